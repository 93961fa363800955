import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from diffusers import AutoencoderKL
from support import DEVICES, aquarius_config, last_checkpoint, picture, seeded, write_captioned

from discreta import DiscretaError, aquarius
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.run.workflow import fit
from discreta.aquarius.storage.model_file import ModelFile
from discreta.training.logs import read_rows


def test_three_layouts_of_the_same_data_give_the_same_loss(tmp_path):
    runs = [
        fit(aquarius_config(f"{layout}-run", write_captioned(tmp_path / layout, layout)))[0]
        for layout in ("coco", "jsonl", "txt")
    ]
    assert read_rows(runs[0]) == read_rows(runs[1]) == read_rows(runs[2])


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
    keys |= {"evaluation.feature_model": "./absent"}
    run = aquarius.train(aquarius_config("run", captioned, keys))
    last = read_rows(run)[-1]
    assert last["clip_ratio_low"] <= last["clip_ratio"] <= last["clip_ratio_high"]
    assert "saturation_t" in last
    assert json.loads(cli("aquarius", "eval", run, "--json", "--data", captioned)[1])["count"] == 2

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
    pipeline.save_pretrained("unchanged")
    pipeline.vae.decoder.conv_out.bias.add_(1)
    with pytest.raises(DiscretaError, match="the VAE has changed"):
        pipeline.save_pretrained("changed")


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
