import numpy as np
import pytest
from support import didicm_config, write_classes

from discreta import didicm
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows


@pytest.mark.parametrize("recipe", ["imagenet_strong", "imagenet_weak"])
def test_the_imagenet_recipes_train_on_an_odd_batch_larger_than_the_data(recipe, tmp_path):
    data = write_classes(tmp_path / "data", ["a", "b"], 6)
    small = ["model.width=4", "data.image_size=16", "train.steps=2", "train.batch_size=7"]
    small += ["data.ratio=0.5", "optimizer.warmup_steps=2", "train.workers=0"]
    config = didicm.Config.load(recipe, [f"data.path={data}", *small])
    run, splits = fit(config)
    peak = {"imagenet_strong": 3.5e-3, "imagenet_weak": 2e-3 * 2**0.5}[recipe]
    assert (len(splits.train), read_rows(run)[-1]["lr"]) == (4, pytest.approx(peak))
    trained = didicm.Classifier.load(run).config
    assert (trained.diffusion.draws, trained.diffusion.weighting) == (1, "rate")
    assert (trained.diffusion.label_mix, trained.sampler.solver, trained.sampler.start) == (
        0,
        "euler",
        1,
    )


def test_a_batch_of_one_trains_where_batch_norm_has_a_single_position(classes):
    run, _ = fit(didicm_config("run", classes, {"train.batch_size": 1}))
    assert np.isfinite(read_rows(run)[-1]["loss"])
