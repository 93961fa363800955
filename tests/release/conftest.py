"""Each release in `commits.txt` writes what a test asks for, once, and today's code opens it."""

from pathlib import Path

import pytest
from release import example_data, example_models
from release.cases import FIRST, RUNS, SECOND, STOP, run_in
from release.releases import COMMITS, HERE, Release, use_hub
from release.running import start


def pytest_ignore_collect(config):
    """These tests need git's history, so they run only when they are asked for by path."""
    asked = (Path(config.invocation_params.dir, word.partition("::")[0]) for word in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in asked) else True


def pytest_collection_modifyitems(items):
    """Drop the tests of what a release did not have yet, which are marked `since(commit)`."""

    def applies(item):
        commit = getattr(item, "callspec", None) and item.callspec.params.get("release")
        firsts = [FIRST, *(mark.args[0] for mark in item.iter_markers("since"))]
        return not commit or COMMITS.index(commit) >= max(map(COMMITS.index, firsts))

    items[:] = filter(applies, items)


def pytest_configure(config):
    config.addinivalue_line("markers", "since(commit): the first release that a test applies to")


@pytest.fixture(scope="session")
def _maker():
    maker = Release(SECOND)
    yield maker
    maker.close()


@pytest.fixture(scope="session")
def data(_maker):
    """The folder of the data sets."""
    return _maker.writes(example_data.write_data)


@pytest.fixture(scope="session")
def models(_maker):
    """The folder of other people's models, whose `hub` stands in for the Hugging Face hub."""
    return _maker.writes(example_models.write_models, _maker.code)


@pytest.fixture(scope="module", autouse=True)
def _offline(models, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        use_hub(models / "hub", patch.setenv, patch.setattr)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", params=COMMITS)
def release(request, models):
    release = Release(request.param, models / "hub")
    yield release
    release.close()


@pytest.fixture(scope="session")
def line_of(release, data, models):
    """Return the words that start one of `RUNS`, in which `{name}` is another, finished run."""

    class Places(dict):
        def __missing__(self, name):
            return run_in(release.writes(start, words(name), RUNS[name].ends_after))

    def words(name):
        places = Places(data=data, models=models)
        return [word.format_map(places) for word in RUNS[name].line.split()]

    return words


@pytest.fixture(scope="session")
def stopped(release, line_of):
    """Return the working folder in which the release left one of `RUNS` half finished."""
    return lambda name: release.writes(start, line_of(name), STOP)


@pytest.fixture(scope="session")
def unbroken(release, line_of):
    """Return the working folder in which the release took one of `RUNS` to its end."""
    return lambda name: release.writes(start, line_of(name), RUNS[name].ends_after)
