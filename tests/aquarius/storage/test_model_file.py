import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import DEVICES, TINY_UNET, relative_error, seeded

from discreta import DiscretaError, aquarius
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.lowbit.backends import BACKENDS
from discreta.aquarius.lowbit.layers import low_bit_layers
from discreta.aquarius.storage.model_file import ModelFile

FILE = Path("unet.safetensors")


def output(unet):
    x, context = (
        torch.randn(2, 4, 6, 8, generator=seeded()),
        torch.randn(2, 5, 32, generator=seeded()),
    )
    with torch.no_grad():
        return unet(x.to(unet.device), 500, context.to(unet.device)).sample


def saved(mode="ternary", **options):
    unet = aquarius.build_unet(mode, **TINY_UNET)
    aquarius.save_packed(unet, FILE, **options)
    return unet


def test_the_full_model_has_the_original_s_counts():
    with torch.device("meta"):
        unet = aquarius.build_unet(mode="ternary")
    layers = low_bit_layers(unet).values()
    assert sum(p.numel() for p in unet.parameters()) == 558_347_012
    assert sum(layer.weight.numel() for layer in layers) == 540_147_712
    assert [sum(layer.weight.ndim == n for layer in layers) for n in (2, 4)] == [160, 96]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("mode", "backend"),
    [*(("ternary", b) for b in BACKENDS), ("binary", "int4"), ("float", "auto")],
)
def test_the_packed_model_gives_the_trained_model_s_output(mode, backend, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if backend != "auto" and (
        obstacle := BACKENDS[backend].module.obstacle(torch.device(device), dtype)
    ):
        pytest.skip(obstacle)
    expected = output(saved(mode))
    loaded = aquarius.load_packed(FILE, backend, device, dtype)
    assert (loaded.dtype, loaded.device.type) == (dtype, device)
    exact = device == "cpu" and backend not in ("int8", "native", "w2a8")
    assert relative_error(output(loaded), expected) < (5e-3 if exact else 0.05)


@pytest.mark.parametrize("mode", ["ternary", "binary"])
def test_every_code_and_scale_survives_saving_loading_moving_and_saving_again(mode):
    unet = saved(mode)
    aquarius.save_packed(aquarius.load_packed(FILE, "unpack").to(torch.bfloat16), FILE)
    file = ModelFile.read(FILE)
    for name, layer in low_bit_layers(unet).items():
        expected = aquarius.quantize(layer.weight, mode)
        found = file.quantized(name, layer.weight.shape, torch.device("cpu"))
        assert torch.equal(found.codes, expected.codes)
        assert torch.equal(found.scales, expected.scales)


@pytest.mark.parametrize("backend", ["unpack", "int4"])
@pytest.mark.parametrize("there", [torch.bfloat16, pytest.param("cuda", marks=pytest.mark.cuda)])
def test_moving_rebuilds_from_the_file_so_a_round_trip_loses_nothing(backend, there):
    saved()
    unet = aquarius.load_packed(FILE, backend)
    before, dtype = output(unet), unet.dtype
    assert relative_error(output(unet.to(there)), before) < 0.05
    assert (unet.dtype, unet.device.type) == (torch.bfloat16, "cuda" if there == "cuda" else "cpu")
    assert torch.equal(output(unet.to("cpu", dtype)), before)


@pytest.mark.parametrize("backend", list(BACKENDS))
def test_changed_biases_norms_and_16_bit_layers_are_saved_and_survive_a_move(backend):
    saved()
    if obstacle := BACKENDS[backend].module.obstacle(torch.device("cpu"), torch.float32):
        pytest.skip(obstacle)
    unet = aquarius.load_packed(FILE, backend, dtype=torch.float32)
    before = output(unet)
    unet.conv_out.weight.mul_(2)
    unet.conv_norm_out.weight.data.fill_(0.5)
    unet.mid_block.resnets[0].conv1.bias.zero_()
    unet.save_pretrained("changed")
    assert relative_error(output(unet), before) > 0.05
    assert torch.equal(
        output(aquarius.load_packed("changed", backend, dtype=unet.dtype)), output(unet)
    )
    if backend == "dense":
        assert (unet.to(torch.bfloat16).conv_norm_out.weight == 0.5).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.add_(0.01),
        lambda layer: layer.add_module("adapter", torch.nn.Linear(2, 2)),
        lambda layer: layer.bias.fill_(1e9),
    ],
)
def test_a_change_that_the_file_cannot_hold_is_refused_and_not_dropped(change):
    saved()
    unet = aquarius.load_packed(FILE, "dense")
    change(unet.mid_block.resnets[0].conv1)
    with pytest.raises(DiscretaError, match=r"changes to mid_block\.resnets\.0\.conv1"):
        unet.save_pretrained("changed")
    assert not Path("changed").exists()


def test_the_compact_file_is_smaller_and_close():
    expected = output(saved(compact=True))
    assert (
        relative_error(output(aquarius.load_packed(FILE, "dense", dtype=torch.float32)), expected)
        < 0.01
    )
    size = FILE.stat().st_size
    saved()
    assert size < 0.95 * FILE.stat().st_size


def test_layers_that_int4_cannot_take_are_reported():
    aquarius.save_packed(aquarius.build_unet(**{**TINY_UNET, "cross_attention_dim": 24}), FILE)
    with pytest.warns(UserWarning, match=r"unpacked: .*attn2\.to_k"):
        aquarius.load_packed(FILE, "int4")


def test_any_truncation_or_flipped_bit_is_refused_by_name():
    saved()
    content, chance = FILE.read_bytes(), random.Random(0)
    header = len(content[: 8 + int.from_bytes(content[:8], "little")].rstrip())
    for trial in range(120):
        damaged = bytearray(content)
        position = chance.randrange(header if trial % 2 else len(content))
        if trial % 5:
            damaged[position] ^= 1 << chance.randrange(8)
        else:
            del damaged[position:]
        (path := Path(f"{trial}.safetensors")).write_bytes(damaged)
        with pytest.raises(DiscretaError, match=path.name):
            ModelFile.read(path)
        path.unlink()


def test_a_newer_version_asks_for_an_upgrade():
    saved()
    with safe_open(FILE, "pt") as file:
        save_file(load_file(FILE), "new", {**file.metadata(), "format_version": "99"})
    with pytest.raises(DiscretaError, match=r"new: format version 99 .* upgrade"):
        aquarius.load_packed("new")


def write_as_the_original(unet, mode, packing, path, version=2):
    tensors, shapes, layers = {}, {}, low_bit_layers(unet)
    for key, weight in unet.state_dict().items():
        name = key.replace("linear_1", "0").replace("linear_2", "2").replace("to_out.0", "to_out")
        name = re.sub(r"transformer_blocks", "blocks", name)
        if key.removesuffix(".weight") not in layers:
            tensors[name] = weight.half()
            continue
        found, shapes[name] = aquarius.quantize(weight, mode), list(weight.shape)
        codes = found.codes.numpy().ravel()
        if mode == "binary":
            packed = np.packbits(codes > 0, bitorder="little")
        else:
            places = np.array([1, 3, 9, 27, 81] if packing == "b3" else [1, 4, 16, 64])
            packed = (
                np.pad(codes + 1, (0, -len(codes) % len(places))).reshape(-1, len(places)) @ places
            )
        tensors[name] = torch.tensor(packed, dtype=torch.uint8)
        tensors[name.replace(".weight", ".gscale")] = found.scales.to(
            torch.float32 if version == 1 else torch.float16
        )
    metadata = {
        "format": f"aquarius-lowbit-{version}",
        "mode": mode,
        "group": "128",
        "packing": packing,
    }
    save_file(tensors, path, {**metadata, "shapes": json.dumps(shapes), "step": "260000"})


@pytest.mark.parametrize(
    ("mode", "packing", "version"),
    [("ternary", "b3", 2), ("ternary", "b2", 1), ("binary", "b2", 2)],
)
def test_the_original_s_file_imports_with_its_codes_scales_and_output(mode, packing, version, cli):
    write_as_the_original(saved(mode), mode, packing, "original.safetensors", version)
    assert cli("aquarius", "import", "original.safetensors", "--out", "model")[0] == 0
    imported, ours = (aquarius.load_packed(path, "dense") for path in ("model" / FILE, FILE))
    torch.testing.assert_close(imported.file.tensors, ours.file.tensors, rtol=0, atol=0)
    assert torch.equal(output(imported), output(ours))
    assert imported.file.pipeline["text"]["encoder"] == "Qwen/Qwen3.5-0.8B"


@pytest.mark.parametrize(
    ("missing", "message"),
    [("tokenizer*", "no tokenizer"), ("*.safetensors", "cannot load"), ("none", "64 channels")],
)
def test_an_import_with_an_encoder_that_cannot_serve_is_refused(missing, message, cli):
    write_as_the_original(saved(), "ternary", "b3", "original.safetensors")
    write_seeded_encoder(Path("encoder"), ["a picture"], 0)
    for file in Path("encoder").glob(missing):
        file.unlink()
    arguments = ["original.safetensors", "--out", "model", "--text-encoder", "encoder"]
    status, _, error = cli("aquarius", "import", *arguments)
    assert (status, Path("model").exists()) == (2, False)
    assert message in error


def test_the_original_s_int4_file_is_refused_with_a_pointer(cli):
    save_file({"w": torch.zeros(2, dtype=torch.int32)}, "int4.safetensors", {"format": "int4"})
    status, _, error = cli("aquarius", "import", "int4.safetensors", "--out", "model")
    assert status == 2
    assert "aquarius_ternary_step260000_base3.safetensors" in error
