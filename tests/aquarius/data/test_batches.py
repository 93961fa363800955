import pytest
import torch
from PIL import Image
from support import aquarius_config, picture

from discreta.aquarius.data.buckets import bucket_size
from discreta.aquarius.run.task import DiffusionTask
from discreta.aquarius.run.workflow import fit


@pytest.fixture
def batches_seen(monkeypatch):
    seen, loss = [], DiffusionTask.loss
    monkeypatch.setattr(DiffusionTask, "loss", lambda t, m, b: seen.append(b) or loss(t, m, b))
    return seen


@pytest.mark.parametrize(
    ("size", "bucket"),
    [
        ((640, 480), (640, 512)),
        ((427, 640), (448, 640)),
        ((4000, 3000), (640, 512)),
        ((100, 50), (512, 256)),
        ((3000, 300), (640, 256)),
    ],
)
def test_buckets_have_sides_from_256_to_640_in_steps_of_64(size, bucket):
    assert bucket_size(size, 256, 640, 64) == bucket


def test_buckets_keep_to_their_budget_and_a_rotated_photo_goes_upright(tmp_path, batches_seen):
    exif = Image.Exif()
    exif[0x0112] = 6
    for i in range(12):
        (data := tmp_path / "data").mkdir(exist_ok=True)
        picture(i, (16, 8) if i % 2 else (8, 8)).save(data / f"{i}.jpg", exif=exif)
        (data / f"{i}.txt").write_text("a thing")
    keys = {"data": {"image_size": 16, "min_side": 8, "bucket_step": 4}, "train.latent_pixels": 64}
    fit(aquarius_config("run", data, {**keys, "train.epochs": 1}))
    shapes = [batch["latents"].shape for batch in batches_seen]
    assert {shape[2:] for shape in shapes} == {(4, 4), (8, 4)}
    assert max(count * height * width for count, _, height, width in shapes) == 64
    assert sum(shape[0] for shape in shapes) == 10


def test_captions_are_dropped_at_their_rate_and_all_of_them_are_used(captioned, batches_seen):
    fit(
        aquarius_config(
            "run", captioned, {"diffusion.caption_dropout": 0.25, "train.batch_size": 200}
        )
    )
    lengths = torch.cat([batch["mask"].sum(1) for batch in batches_seen])
    assert (lengths.bincount()[[1, 3, 4]] / 800).tolist() == pytest.approx(
        [0.25, 0.375, 0.375], abs=0.05
    )
