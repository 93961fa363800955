import json
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from support import TINY_DDPM, TINY_UNET, relative_error, seeded

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backends import BACKENDS
from discreta.aquarius.lowbit.layers import weight_layers
from discreta.aquarius.storage.model_file import ModelFile

ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn2"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("lora") / "unet.safetensors"
    aquarius.save_packed(aquarius.build_unet(**{**TINY_UNET, "block_out_channels": (32,)}), path)
    return path


def output(unet, **options):
    if isinstance(unet, diffusers.UNet2DModel):
        return unet(torch.randn(2, 3, 8, 8, generator=seeded()), 500).sample
    x, text = torch.randn(2, 4, 6, 8, generator=seeded()), torch.randn(2, 5, 32, generator=seeded())
    return unet(x, 500, text, **options).sample


def random_lora(path, only=""):
    """Return factors of rank 2 for each layer, in diffusers' format."""
    lora = {}
    for name, layer in weight_layers(ModelFile.read(path).blueprint.skeleton()).items():
        if only in name:
            outputs, *inputs = layer.weight.shape
            down = torch.randn(2, *inputs)
            lora[f"unet.{name}.lora_A.weight"] = down / down[0].norm()
            lora[f"unet.{name}.lora_B.weight"] = torch.randn(outputs, 2, *[1] * len(inputs[1:])) / 4
    return lora


def merged(path, *weighted):
    """Return the dense model with W + scale · BA, which is what a LoRA means."""
    unet = aquarius.load_packed(path, "dense", dtype=torch.float32)
    for lora, scale in weighted:
        for key in (key for key in lora if "lora_A" in key):
            layer = unet.get_submodule(key.removeprefix("unet.").removesuffix(".lora_A.weight"))
            change = lora[key.replace("lora_A", "lora_B")].flatten(1) @ lora[key].flatten(1)
            layer.weight.data = layer.weight.float() + scale * change.view(layer.weight.shape)
    return unet


@pytest.mark.parametrize("backend", ["unpack", "native"])
@pytest.mark.parametrize("kind", ["conditional", "unconditional"])
def test_a_lora_on_every_layer_acts_as_if_merged_while_the_weights_stay_packed(file, kind, backend):
    if obstacle := BACKENDS[backend].module.obstacle(torch.device("cpu"), torch.float32):
        pytest.skip(obstacle)
    if kind == "unconditional":
        model = aquarius.make_lowbit(diffusers.UNet2DModel(**TINY_DDPM), skip="upsamplers")
        aquarius.save_packed(model, file := Path("ddpm"))
    lora, unet = random_lora(file), aquarius.load_packed(file, backend, dtype=torch.float32)
    before, size, blocks = output(unet), unet.resident_bytes(), set(map(type, unet.modules()))
    unet.load_lora_adapter(lora)
    expected = output(merged(file, (lora, 1)))
    assert relative_error(output(unet), expected) < (0.04 if backend == "native" else 1e-4)
    assert relative_error(before, expected) > 0.3
    assert unet.resident_bytes() == size + sum(tensor.nbytes for tensor in lora.values())
    assert {type(m) for m in unet.modules() if "Fused" in type(m).__name__} == {
        kind for kind in blocks if "Fused" in kind.__name__
    }
    unet.unload_lora()
    assert torch.equal(output(unet), before)


def test_adapters_add_up_by_their_weights_survive_a_move_and_are_never_dropped(file):
    unet = aquarius.load_packed(file, "unpack", dtype=torch.float32)
    first, second = random_lora(file, "attn"), random_lora(file, "mid_block")
    unet.load_lora_adapter(first, adapter_name="first")
    unet.load_lora_adapter(second, adapter_name="second")
    unet.set_adapters(["first", "second"], [0.5, -1])
    found = output(unet.to(torch.bfloat16).float(), cross_attention_kwargs={"scale": 2})
    assert relative_error(found, output(merged(file, (first, 1), (second, -2)))) < 1e-4
    with pytest.raises(DiscretaError, match="holds no LoRA"):
        aquarius.save_packed(unet, "with")
    with pytest.raises(DiscretaError, match="cannot merge"):
        unet.fuse_lora()
    with pytest.raises(DiscretaError, match="no adapter is named third"):
        unet.set_adapters("third")


@pytest.mark.parametrize(
    ("spelling", "extra", "settings", "scale"),
    [
        ("unet.{}.to_out.0.lora.{}.weight", {}, {}, 1),
        ("{}.processor.to_out_lora.{}.weight", {}, {}, 1),
        ("{}.to_out.0.lora.{}.weight", {f"{ATTENTION}.to_out.0.alpha": torch.tensor(6)}, {}, 3),
        ("unet.{}.to_out.0.lora.{}.weight", {}, {"unet.lora_alpha": 8}, 4),
        (
            "unet.{}.to_out.0.lora.{}.weight",
            {},
            {"unet.alpha_pattern": {"to_out.0": 4}, "unet.use_rslora": True},
            4 / 2**0.5,
        ),
    ],
)
def test_each_of_diffusers_spellings_is_read_with_its_scale(file, spelling, extra, settings, scale):
    lora = random_lora(file, f"{ATTENTION}.to_out")
    tensors = {spelling.format(ATTENTION, k): v for k, v in zip(("down", "up"), lora.values())}  # noqa: B905
    metadata = {"lora_adapter_metadata": json.dumps(settings)}
    save_file(tensors | extra, "pytorch_lora_weights.safetensors", metadata)
    unet = aquarius.load_packed(file, "dense", dtype=torch.float32)
    unet.load_lora_adapter(".")
    assert relative_error(output(unet), output(merged(file, (lora, scale)))) < 1e-5


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("text_encoder.layers.0.q_proj.lora_A.weight", "holds text_encoder"),
        (f"unet.{ATTENTION}.to_q.lora_magnitude_vector", "plain LoRA"),
        (f"unet.{ATTENTION}.to_q.lora_B.weight", "for another model"),
    ],
)
def test_a_lora_that_cannot_be_honoured_whole_is_refused_and_changes_nothing(file, key, message):
    unet = aquarius.load_packed(file, "dense")
    before = output(unet)
    save_file(random_lora(file, ATTENTION) | {key: torch.ones(3, 2)}, "lora")
    with pytest.raises(DiscretaError, match=f"lora: .*{message}"):
        unet.load_lora_adapter("lora")
    assert torch.equal(output(unet), before)


def stock(file):
    packed = ModelFile.read(file)
    unet = packed.blueprint.shell()
    unet.load_state_dict(packed.dense_weights(), assign=True)
    return unet.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 32},
        {"use_rslora": True, "rank_pattern": {"to_v": 2}, "alpha_pattern": {"attn2.to_q": 20}},
    ],
)
def test_a_lora_from_peft_has_the_strength_that_it_was_trained_with(file, settings):
    peft = pytest.importorskip("peft")
    targets = ["to_q", "to_v", "conv1"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    trained = peft.get_peft_model(stock(file), config)
    trained.save_pretrained("by_peft")
    trained.base_model.model.save_lora_adapter("by_diffusers", weight_name="my style.safetensors")
    unet = aquarius.load_packed(file, "unpack", dtype=torch.float32)
    assert relative_error(output(unet), expected := output(trained)) > 0.1
    for source in ("by_peft", "by_peft/adapter_model.safetensors", "by_diffusers"):
        unet.load_lora_adapter(source)
        assert relative_error(output(unet), expected) < 1e-4, source


def test_a_lora_from_kohya_has_the_strength_that_diffusers_gives_it(file):
    pytest.importorskip("peft")
    tensors = {}
    for key, factor in random_lora(file, "attentions").items():
        layer, side = key.removesuffix(".weight").split(".lora_")
        name = f"lora_{layer.replace('.', '_')}"
        tensors[f"{name}.lora_{'down' if side == 'A' else 'up'}.weight"] = factor
        tensors[f"{name}.alpha"] = torch.tensor(1.0 if "proj_in" in name else 3.0)
    save_file(tensors, "sketch.safetensors")
    loader, reference = diffusers.loaders.StableDiffusionLoraLoaderMixin, stock(file)
    loader.load_lora_into_unet(*loader.lora_state_dict("sketch.safetensors"), reference)
    unet = aquarius.load_packed(file, "dense", dtype=torch.float32)
    unet.load_lora_adapter(".")
    assert relative_error(output(unet), output(reference)) < 1e-4
    save_file(tensors, "other.safetensors")
    with pytest.raises(DiscretaError, match=r"other\.safetensors, sketch.*weight_name"):
        unet.load_lora_adapter(".")
