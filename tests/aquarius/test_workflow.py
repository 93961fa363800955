import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from diffusers import AutoencoderKL
from PIL import Image
from support import DEVICES, aquarius_config, last_checkpoint, picture, seeded, write_captioned

from discreta import DiscretaError, aquarius
from discreta.aquarius import cache
from discreta.aquarius.buckets import bucket_size
from discreta.aquarius.model_file import ModelFile
from discreta.aquarius.task import DiffusionTask
from discreta.aquarius.text_encoder import write_seeded_encoder
from discreta.aquarius.workflow import fit
from discreta.training.logs import read_rows


@pytest.fixture
def batches_seen(monkeypatch):
    seen, loss = [], DiffusionTask.loss
    monkeypatch.setattr(DiffusionTask, "loss", lambda t, m, b: seen.append(b) or loss(t, m, b))
    return seen


def test_three_layouts_of_the_same_data_give_the_same_loss(tmp_path):
    runs = [
        fit(aquarius_config(f"{layout}-run", write_captioned(tmp_path / layout, layout)))[0]
        for layout in ("coco", "jsonl", "txt")
    ]
    assert read_rows(runs[0]) == read_rows(runs[1]) == read_rows(runs[2])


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


def test_the_cache_goes_on_after_an_interruption_and_states_its_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "SHARD_ROWS", 2)
    row, computed = np.dtype([("x", np.int64)]), []
    shards = cache.Shards.plan(tmp_path, "recipe", [bytes([i]) for i in range(5)], row)

    def compute(rows):
        computed.append(rows.start)
        if computed == [0, 2]:
            raise KeyboardInterrupt
        yield np.array([(10 * i,) for i in rows], row)

    with pytest.raises(KeyboardInterrupt):
        cache.fill(tmp_path, [(shards, compute)], private=True)
    cache.fill(tmp_path, [(shards, compute)], private=True)
    assert computed == [0, 2, 2, 4]
    assert shards[np.array([4, 0, 3])]["x"].tolist() == [40, 0, 30]
    assert "caching 2 of 3 shards: 0.0 MB" in capsys.readouterr().err

    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1}))
    with pytest.raises(DiscretaError, match="a larger disk"):
        cache.fill(tmp_path, [(cache.Shards.plan(tmp_path, "new", [b""], row), compute)], False)


def test_a_shared_cache_notices_every_kind_of_change(tmp_path, monkeypatch):
    monkeypatch.setattr(aquarius.workflow.Trainer, "fit", lambda _: None)
    data, shards = write_captioned(tmp_path / "data", "txt"), set()
    write_seeded_encoder(Path("encoder"), ["a thing"], 0)

    def new_shards(keys=None):
        common = {"data.cache_dir": "cache", "text.encoder": "encoder"}
        fit(aquarius_config("run", data, {**common, **(keys or {})}))
        before = len(shards)
        shards.update(Path("cache").glob("*.npy"))
        return len(shards) - before

    assert (new_shards(), new_shards()) == (4, 0)
    status = (data / "p0.png").stat()
    (data / "p0.png").write_bytes((data / "p0.png").read_bytes())
    os.utime(data / "p0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert new_shards() == 1
    (data / "p0.txt").write_text("another caption")
    assert new_shards() == 1
    assert new_shards({"data.image_size": 4}) == 2
    write_seeded_encoder(Path("encoder"), ["a thing"], 1)
    assert new_shards() == 2


def write_clip(folder):
    write_seeded_encoder(folder, ["picture 0 1 2 3 4 5"], 0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    config = transformers.CLIPConfig(
        text_config={**sizes, "vocab_size": 16, "eos_token_id": 2},
        vision_config={**sizes, "image_size": 8, "patch_size": 4},
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8).save_pretrained(folder)


@pytest.mark.parametrize("device", DEVICES)
def test_the_latent_path_trains_tracks_clip_moves_and_decodes_in_tiles(captioned, cli, device):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=4, latent_channels=3, shift_factor=0.1, **blocks
    )
    vae.save_pretrained("vae")
    write_clip(Path("clip"))
    keys = {"latents.vae": "vae", "model.gradient_checkpointing": True, "device": device}
    keys |= {
        "diffusion": {"prediction": "v", "min_snr": 5},
        "train.eval_every": 1,
        "train.steps": 3,
    }
    keys |= {"evaluation.track_clip": True, "evaluation.clip_model": "clip"}
    run = aquarius.train(aquarius_config("run", captioned, keys))
    last = read_rows(run)[-1]
    assert last["clip_ratio_low"] <= last["clip_ratio"] <= last["clip_ratio_high"]
    assert "saturation_t" in last
    assert json.loads(cli("aquarius", "eval", run, "--json", "--data", captioned)[1])["count"] == 6

    shutil.rmtree("vae")
    pipeline = aquarius.AquariusPipeline.from_pretrained(
        shutil.move(run / "model", "moved"), device=device
    )
    options = {"height": 48, "width": 48}
    latents = pipeline("a", generator=seeded(), output_type="latent", **options).images
    with torch.no_grad():
        expected = (vae.decode(latents.cpu() / 0.18215 + 0.1).sample / 2 + 0.5).clamp(0, 1)
    whole = pipeline("a", generator=seeded(), output_type="pt", **options).images.cpu()
    pipeline.enable_vae_tiling(32)
    tiled = pipeline("a", generator=seeded(), output_type="pt", **options).images.cpu()
    assert (whole - expected).abs().mean() < (0.01 if device == "cuda" else 1e-5)
    assert 0 < (tiled - whole).abs().mean() < 0.1


@pytest.mark.parametrize("source", [".", "model"])
def test_fine_tuning_starts_from_exactly_the_earlier_codes_and_scales(aquarius_run, source):
    config = aquarius.Config(
        output_dir="run",
        device="cpu",
        model={"init_from": aquarius_run / source},
        optimizer={"lr": 1e-20},
        train={"steps": 1, "batch_size": 2},
        sampling={"steps": 1},
    )
    run = aquarius.train(config, train_data=[(picture(i), "a photo") for i in range(4)])
    before, after = (ModelFile.read(r / "model" / "unet.safetensors") for r in (aquarius_run, run))
    torch.testing.assert_close(after.tensors, before.tensors, rtol=0, atol=0)


def test_a_float_run_packs_to_ternary_after_training(captioned, cli):
    run = fit(aquarius_config("run", captioned, {"model.mode": "float"}))[0]
    assert cli("aquarius", "pack", run, "--mode", "ternary", "--compact", "--out", "file")[0] == 0
    name = "mid_block.resnets.0.conv1"
    weight = last_checkpoint(run).weights[f"{name}.weight"]
    found = ModelFile.read(Path("file")).quantized(name, weight.shape, torch.device("cpu"))
    assert torch.equal(found.codes, aquarius.quantize(weight).codes)
