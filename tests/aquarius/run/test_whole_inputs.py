"""The model sees all of each caption and each image."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import aquarius_config, picture, seeded

from discreta import DiscretaError, aquarius
from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.encoders.codec import PixelCodec
from discreta.aquarius.run.task import DiffusionTask
from discreta.aquarius.run.workflow import fit
from discreta.data.captioned import Captioned

START = "a long caption that goes on " * 7


@pytest.fixture
def batches(monkeypatch):
    seen, loss = [], DiffusionTask.loss
    monkeypatch.setattr(DiffusionTask, "loss", lambda t, m, b: seen.append(b) or loss(t, m, b))
    return seen


def train(pairs, keys=None, run="run"):
    """Train for an epoch on all of `pairs`, with the default limit on tokens."""
    values = aquarius_config(run, None).model_dump(exclude_unset=True) | {"text": {}}
    usual = {"train.epochs": 1, "diffusion.caption_dropout": 0, "text.encoder": "seeded"}
    config = aquarius.Config(**values).updated(usual).updated(keys or {})
    given = {"train": pairs, "validation": [(picture(1000 + i), pairs[-i][1]) for i in range(2)]}
    return fit(config, {name: Captioned.from_dataset(data) for name, data in given.items()})[0]


def count_embeddings(batches):
    pairs = [
        pair for batch in batches for pair in zip(batch["context"], batch["mask"], strict=True)
    ]
    return len({context[mask].numpy().tobytes() for context, mask in pairs})


def draw(pipeline, prompt):
    return pipeline(prompt, generator=seeded(), output_type="pt").images


@pytest.mark.parametrize("mask", [True, False])
def test_captions_and_prompts_that_differ_at_the_end_are_told_apart(batches, mask):
    pairs = [(picture(i), f"{START} end{i}") for i in range(6)]
    run = train(pairs, {"text.mask": mask})
    assert count_embeddings(batches) == 6
    pipeline = aquarius.AquariusPipeline.from_pretrained(run, "dense")
    assert not torch.equal(*(draw(pipeline, f"{START * 3} end{i}") for i in range(2)))


def test_one_long_caption_does_not_lengthen_the_others_in_the_cache():
    run = train([(picture(i), f"thing {i}" if i else START * 10) for i in range(12)])
    padded_to_the_longest = 12 * 420 * 64 * 2
    size = sum(file.stat().st_size for file in (run / "cache").glob("*.npy"))
    assert size < padded_to_the_longest / 3


def test_a_caption_past_the_encoder_s_limit_is_refused_before_anything_is_written():
    with pytest.raises(DiscretaError, match=r"text\.max_tokens=512"):
        train([(picture(i), START * 13) for i in range(2)])
    assert not Path("run").exists()


def test_fine_tuning_a_seeded_model_learns_new_words_and_keeps_the_old(aquarius_run, batches):
    pairs = [(picture(i), f"{START} zebra{i}") for i in range(30)]
    keys = {"model.init_from": aquarius_run}
    run = train(pairs, keys)
    assert count_embeddings(batches) == 30
    before, after = (
        aquarius.AquariusPipeline.from_pretrained(r, "dense").text_encoder(["a photo of a 01"], 8)
        for r in (aquarius_run, run)
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    train(pairs, {**keys, "train.epochs": 2})  # it resumes with the same words
    assert count_embeddings(batches) == 30


def with_red_ends(seed, size):
    """A bluish picture whose two ends are red."""
    pixels = np.array(picture(seed, size, channel=2))
    lengthwise = pixels if size[1] > size[0] else pixels.transpose(1, 0, 2)
    lengthwise[:4] = lengthwise[-4:] = 255, 0, 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize("keys", [{}, {"data.min_side": 8, "data.bucket_step": 4}])
def test_both_ends_of_wide_and_tall_images_are_taught_in_their_own_shape(batches, keys):
    sizes = [(32, 8)] * 6 + [(8, 32), (16, 32)]
    pairs = [(with_red_ends(i, size), "a thing") for i, size in enumerate(sizes)]
    train(pairs, {"data.image_size": 16, **keys})
    shapes = []
    for batch in batches:
        regions = batch.get("region", torch.ones_like(batch["latents"][:, :1], dtype=bool))
        for image, region in zip(PixelCodec(2).decode(batch["latents"]), regions, strict=True):
            region = region[0].repeat_interleave(2, 0).repeat_interleave(2, 1)
            taught = image[:, region.any(1)][:, :, region.any(0)]
            shapes.append(tuple(taught.shape[:0:-1]))
            lengthwise = taught if taught.shape[1] > taught.shape[2] else taught.mT
            assert lengthwise[0, [0, -1]].min() > 0.8 > lengthwise[0, 8].max()
    assert sorted(shapes) == [(4, 16), (8, 16), *[(16, 4)] * 6]


@pytest.mark.parametrize(("crop", "size"), [(False, (16, 4)), (True, (16, 16))])
def test_samples_have_the_shape_that_most_images_trained_in(crop, size):
    pairs = [(picture(i, (32, 8)), "a thing") for i in range(6)]
    run = train(pairs, {"data.image_size": 16, "data.crop": crop})
    assert aquarius.AquariusPipeline.from_pretrained(run, "dense")("a thing").images[0].size == size


def test_padding_has_no_part_in_the_loss():
    clean, noise, output = torch.randn(3, 2, 3, 4, 6)
    region, timesteps = (torch.arange(6) < 2).expand(2, 1, 4, 6), torch.tensor([5, 700])
    found = Ddpm().loss(lambda *_: output, clean, noise, timesteps, region=region)
    torch.testing.assert_close(found, (output - clean)[..., :2].square().mean((1, 2, 3)))
