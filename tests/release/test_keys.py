"""The keys, flags and recipes that a release's pages name remain, and stored configs are whole."""

import json
import re
from importlib import import_module

import pytest
from release.cases import run_in
from release.pages import pages
from release.running import command

from discreta.config import flatten

models_of_ours = pytest.mark.parametrize("model", ["didicm", "aquarius"])
_OF_OTHER_PROGRAMS = re.compile(r"`(torchrun|srun|sbatch|tensorboard) [^`]*`|```.*?```", re.DOTALL)
_OF_TORCHRUN = {"--max-restarts", "--nproc-per-node", "--standalone"}


def config_class(model):
    return import_module(f"discreta.{model}").Config


def keys(config):
    return dict(flatten(config.model_dump(mode="json")))


def flags(*words):
    """Return the flags of a command, and of all that its `--help` leads to."""
    text = command(*words, "--help").out
    below = re.search(r"\{([\w,-]+)\}\s+\.\.\.", text)
    names = below[1].split(",") if below else []
    return set(re.findall(r"--[\w-]+", text)).union(*(flags(*words, name) for name in names))


def test_every_flag_on_a_page_remains(release):
    prose = _OF_OTHER_PROGRAMS.sub("", "".join(pages(release.commit).values()))
    named = set(re.findall(r"`[^`\n]*?(?<![\w-])(--[a-z][\w-]+)", prose)) - _OF_TORCHRUN
    assert named
    assert named - flags() == set()


@models_of_ours
def test_every_key_of_the_manual_takes_the_value_that_it_shows(release, model):
    sections = pages(release.commit)["docs/config.md"].split("\n## ")
    tables = "".join(text for text in sections if text.lower().startswith(("both", model)))
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", tables, re.MULTILINE)
    assert len(rows) > 40
    for key, value in rows:
        config_class(model).load(None, [f"{key}={value}"])


@models_of_ours
def test_every_later_key_says_what_its_absence_from_a_stored_config_means(stopped, model):
    file = run_in(stopped(f"{model}-demo")) / "run.json"
    kind = config_class(model)
    upgraded = dict(flatten(kind.upgraded(json.loads(file.read_text())["config"])))
    assert keys(kind()).keys() - upgraded.keys() == set(), "add these to the model's migrations"


@models_of_ours
def test_every_recipe_remains_and_lists_the_keys_that_it_has_changed(release, model):
    kind = config_class(model)
    revised = import_module(f"discreta.{model}.migrations").REVISED_RECIPES
    files = release.code.glob(f"configs/{model}/*.yaml")
    recipes = [file for file in files if not file.stem.startswith("study_")]
    assert recipes
    for file in recipes:
        old, new = keys(kind.load(file)), keys(kind.load(file.stem))
        changed = {key for key in new if old[key] != new[key]}
        assert changed <= set(revised.get(file.stem, ())), f"add these to {file.stem}'s revisions"


def test_every_study_remains_and_is_read(release, cli):
    files = sorted(release.code.glob("configs/didicm/study_*.yaml"))
    assert files
    for config in [*files, *(file.stem for file in files)]:
        error = cli("didicm", "study", "--config", config, "jobs=-1")[2]  # so that nothing runs
        (complaint,) = error.splitlines()
        assert "'jobs'" in complaint
