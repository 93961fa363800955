"""Which settings a run goes on with, and what a refusal says."""

import json
import shutil
from pathlib import Path

import pytest
from support import aquarius_config, didicm_config

from discreta import DiscretaError, didicm
from discreta.aquarius.run.workflow import fit as fit_aquarius
from discreta.config import find_recipe
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows
from discreta.training.run_folder import open_run
from discreta.training.world import World


@pytest.fixture
def first_recipe_run(classes):
    """Return the overrides of a run of `imagenet_strong`, stored as the first release stored it."""
    line = [f"data.path={classes}", "output_dir=run", "model.backbone=didirn8", "model.width=4"]
    line += ["data.image_size=8", "train.steps=1", "train.batch_size=4", "train.workers=0"]
    fit(didicm.Config.load("imagenet_strong", [*line, "model.label_smoothing=0"]))
    record = json.loads(Path("run/run.json").read_text())
    for section, key in [
        ("diffusion", "min_time"),
        ("data", "crop_rule"),
        ("train", "sync_batch_norm"),
    ]:
        record["config"][section].pop(key, None)
    record["config"]["version"] = 1
    Path("run/run.json").write_text(json.dumps(record))
    return line


def test_a_run_keeps_its_recipe_s_old_values_unless_the_user_sets_others(first_recipe_run):
    def settings(recipe, *more):
        config = make_plan(didicm.Config.load(recipe, [*first_recipe_run, *more])).config
        return config.model.label_smoothing, config.diffusion.min_time, config.data.crop_rule

    assert settings("imagenet_strong", "output_dir=new") == (0.1, 1e-5, "timm")
    assert settings("imagenet_strong") == (0, 1e-3, "box")
    assert settings("imagenet_strong", "diffusion.min_time=1e-5") == (0, 1e-5, "box")
    assert settings(shutil.copy(find_recipe("imagenet_strong", "didicm"), ".")) == (0, 1e-3, "box")
    Path("mine.yaml").write_text("diffusion.min_time: 0.01")
    assert settings("mine.yaml") == (0, 0.01, "box")
    with pytest.raises(DiscretaError, match=r"label_smoothing was 0.0 and is now 0.1"):
        fit(didicm.Config.load("imagenet_strong", [*first_recipe_run, "model.label_smoothing=0.1"]))


def test_the_smallest_time_reaches_the_loss(classes):
    keys = [{"train.steps": 1, "diffusion.min_time": t} for t in (1e-5, 0.5)]
    low, high = (
        read_rows(fit(didicm_config(f"run{i}", classes, k))[0]) for i, k in enumerate(keys)
    )
    assert low[0]["loss"] != high[0]["loss"]


def test_a_refused_resume_says_how_the_data_has_changed(classes):
    data = Path(shutil.copytree(classes, "data"))
    fit(config := didicm_config("run", data, {"train.steps": 1}))
    with pytest.raises(DiscretaError, match="seed was 0 and is now 1"):
        fit(config.updated({"seed": 1}))
    (data / "01" / "0.png").unlink()
    with pytest.raises(DiscretaError, match="images of '01' went from 20 to 19"):
        fit(config)


def test_a_refused_resume_of_aquarius_names_the_key_and_no_hash(aquarius_run, classes):
    keys = {"train.steps": 30, "data.caption_template": "my {}"}
    with pytest.raises(DiscretaError, match=r"caption_template was a photo of a \{\}") as refusal:
        fit_aquarius(aquarius_config(shutil.copytree(aquarius_run, "run"), classes, keys))
    assert "sha256" not in str(refusal.value)


def test_a_kill_during_the_first_write_leaves_a_folder_in_which_the_command_runs(classes):
    (scratch := Path("run/.run.json.0123abcd.partial")).mkdir(parents=True)
    (scratch / "run.json").write_text('{"vers')
    Path("run/.lock").touch()
    fit(didicm_config("run", classes, {"train.steps": 1}))
    assert read_rows(Path("run"))[-1]["step"] == 1


@pytest.mark.parametrize(
    ("part", "words"), [("network", "network has other layers"), ("source", "started from")]
)
def test_a_refusal_says_in_words_which_part_has_changed(didicm_run, part, words):
    shutil.copytree(didicm_run, "run")
    config, world = didicm.Config.load("run/config.yaml", ["output_dir=run"]), World("cpu")
    with open_run(config, world, {part: {"code": "1f", "layers": "2e"}}):
        pass
    changed = open_run(config, world, {part: {"code": "3d", "layers": "4c"}})
    with pytest.raises(DiscretaError) as refusal, changed:
        pass
    assert str(refusal.value).count(words) == 1
