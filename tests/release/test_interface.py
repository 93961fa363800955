"""Whatever a release offered is still offered. Additions are free."""

import json
from functools import reduce
from pathlib import Path

import pytest
from release import interface
from release.running import attempt

from discreta import DiscretaError
from discreta.config import flatten, keys_of

GONE = object()


@pytest.fixture(scope="session")
def released(examples):
    described = json.loads((examples / "interface.json").read_text())
    assert all(described.values())
    return described


def look_up(name):
    package, _, path = name.partition(":")
    first, *members = path.split(".")
    value = interface.exported(package).get(first, GONE)
    return reduce(lambda owner, member: getattr(owner, member, GONE), members, value)


def broken_calls(old, new):
    """Yield why a call that fitted the `old` parameters may not mean the same with the `new`."""
    today = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [kind for _, kind, _ in new]:
                yield f"*{name} is gone"
        elif name not in today:
            yield f"{name} is gone"
        elif today[name][1] != kind:
            yield f"{name} was {kind}, and is {today[name][1]}"
        elif kind != "KEYWORD_ONLY" and today[name][0] != place:
            yield f"{name} has moved"
        elif default is not None and today[name][2] != default:
            yield f"{name} had the default {default}, and has {today[name][2]}"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and name not in [p[0] for p in old]:
            yield f"{name} is new, and has no default"


def refusal(model, recipe=None, overrides=()):
    try:
        look_up(f"discreta.{model}:Config").load(recipe, overrides)
    except DiscretaError as error:
        return str(error)
    return None


def study_complaints(config, *overrides):
    """Return what `study` says of a config. The count of jobs is wrong so that nothing runs."""
    outcome = attempt("didicm", "study", "--config", config, "jobs=-1", *overrides)
    assert outcome.status == 2
    return outcome.error


def test_every_exported_name_and_its_members_remain(released):
    assert [name for name in released["names"] if look_up(name) is GONE] == []


def test_every_call_that_was_valid_still_means_the_same(released):
    problems = [
        f"{name}: {problem}"
        for name, old in released["names"].items()
        if old is not None and look_up(name) is not GONE
        for problem in broken_calls(old, interface.parameters(look_up(name)) or [])
    ]
    assert problems == []


def test_every_command_remains(released):
    assert released["commands"].keys() - interface.commands().keys() == set()


def test_every_flag_remains_with_its_choices(released):
    today = interface.commands()
    missing = [
        f"{name} {flag}"
        for name, flags in released["commands"].items()
        for flag in flags
        if flag not in today.get(name, [])
    ]
    assert missing == []


@pytest.mark.parametrize("model", interface.MODELS)
def test_every_config_key_remains_with_its_choices(released, model):
    refusals = [refusal(model, overrides=[setting]) for setting in released["settings"][model]]
    assert refusals
    assert [text for text in refusals if text] == []


def test_every_key_of_a_study_remains(released):
    Path("study.yaml").write_text("models: {}")
    keys = [*released["study keys"], "no_such_key"]
    unknown = [k for k in keys if "unknown key" in study_complaints("study.yaml", f"{k}=[]")]
    assert unknown == ["no_such_key"]


@pytest.mark.parametrize("model", interface.MODELS)
def test_every_recipe_remains(released, model):
    def loads(recipe):
        if not recipe.startswith("study_"):
            return refusal(model, recipe) is None
        complaints = study_complaints(recipe).splitlines()
        return len(complaints) == 1 and "'jobs'" in complaints[0]

    assert released["recipes"][model]
    assert [recipe for recipe in released["recipes"][model] if not loads(recipe)] == []


@pytest.mark.parametrize("model", interface.MODELS)
def test_every_later_key_says_what_its_absence_from_a_stored_config_means(examples, model):
    kind = look_up(f"discreta.{model}:Config")
    (file,) = examples.glob(f"stopped/{model}-demo/runs/*/run.json")
    stored = dict(flatten(json.loads(file.read_text())["config"]))
    assert {key for key, _ in keys_of(kind)} - stored.keys() - kind.absent.keys() == set()


@pytest.mark.parametrize("model", interface.MODELS)
def test_every_key_that_a_recipe_has_changed_is_listed_as_revised(examples, model):
    kind = look_up(f"discreta.{model}:Config")
    for file in examples.glob(f"code/configs/{model}/*.yaml"):
        if not file.stem.startswith("study_"):
            old, new = (dict(flatten(kind.load(c).model_dump())) for c in (file, file.stem))
            changed = {key for key in new if old[key] != new[key]}
            assert changed <= set(kind.revised.get(file.stem, ())), file.stem
