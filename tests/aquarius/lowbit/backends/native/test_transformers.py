"""Transformers on `native`: torch's functions swapped, and the known blocks fused."""

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux2 import Flux2AttnProcessor
from support import relative_error, seeded
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from discreta import aquarius
from discreta.aquarius.lowbit.backends.native import library
from discreta.aquarius.lowbit.backends.swaps import swapping, unswapped
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.networks.dit import DIT
from discreta.devices import fastest_dtype

CPU = torch.device("cpu")
SINGLE = "single_transformer_blocks.0"


@pytest.fixture
def calls(kernel, monkeypatch):
    """The names of the kernels that have run."""
    names, call = [], library.Library.call
    monkeypatch.setattr(library.Library, "call", lambda *a: names.append(a[1]) or call(*a))
    return names


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    torch.manual_seed(0)
    model = diffusers.Flux2Transformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(8, 8, 8, 8),
        rope_theta=10,
        guidance_embeds=False,
    ).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "attn.norm" in name:
            weight.uniform_(0.2, 2)
        elif "modulation" in name:  # or the blocks would add next to nothing
            weight.mul_(20)
    aquarius.make_lowbit(model, skip=[n for n, _ in model.named_children() if "embed" in n][1:])
    aquarius.save_packed(model, path := tmp_path_factory.mktemp("flux2") / "model")
    return path


def both(file, dtype=torch.float32):
    return aquarius.load_packed(file, "native", dtype=dtype), aquarius.load_packed(file, "dense")


def output(model, **options):
    shapes = (2, 21, 8), (2, 5, 16), (21, 4), (5, 4)
    x, text, *places = (torch.randn(shape, generator=seeded()) for shape in shapes)
    tokens = x.to(model.dtype), text.to(model.dtype)
    return model(*tokens, torch.tensor([0.9, 0.2]), *places, **options).sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_flux2_runs_fused_in_any_type_and_is_near_dense(calls, file, dtype):
    native, dense = both(file, dtype)
    found = output(native)
    assert (native.dtype, found.dtype, calls.count("attention")) == (dtype, dtype, 3)
    assert relative_error(found, output(dense)) < (0.06 if dtype == torch.bfloat16 else 0.02)


def test_fused_flux2_takes_a_lora_and_its_scale_and_compiles_in_one_graph(file):
    models, factors = both(file), {}
    before = output(models[1])
    for name in [f"{SINGLE}.attn.to_qkv_mlp_proj", f"{SINGLE}.attn.to_out"]:
        outputs, inputs = models[0].get_submodule(name).shape
        factors[f"{name}.lora_A.weight"] = torch.randn(2, inputs) / 4
        factors[f"{name}.lora_B.weight"] = torch.randn(outputs, 2)
    for model in models:
        model.load_lora_adapter(factors)
    options = {"joint_attention_kwargs": {"scale": 0.5}}
    found, expected = (output(model, **options) for model in models)
    assert relative_error(found, expected) < 0.03 < 0.2 < relative_error(before, expected)
    torch.compiler.reset()
    compiled = torch.compile(models[0], backend="eager", fullgraph=True)
    with unswapped():  # as the compiled model is
        expected = output(models[0], **options)
    assert torch.equal(output(compiled, **options), expected)


def test_a_hook_and_a_user_s_processor_act_on_flux2_as_they_do_on_dense(file):
    class Loud(Flux2AttnProcessor):
        def __call__(self, attn, x, text, mask=None, image_rotary_emb=None):
            return [9 * y for y in super().__call__(attn, x, text, mask, image_rotary_emb)]

    models = both(file)
    for change in [
        lambda m: m.transformer_blocks[0].attn.set_processor(Loud()),
        lambda m: m.get_submodule(f"{SINGLE}.norm").register_forward_hook(lambda *a: -a[2]),
    ]:
        before = output(models[1])
        found, expected = (output(model) for model in models if change(model) or True)
        assert relative_error(found, expected) < 0.03 < relative_error(before, expected)


def test_the_dit_runs_fused_and_is_near_dense(calls):
    sizes = {"channels": 4, "text_width": 16, "width": 64, "depth": 2, "heads": 2}
    network = Blueprint(DIT, sizes, "ternary", 128).build().requires_grad_(False)
    for weight in (network.modulation.weight, *(block.offsets for block in network.blocks)):
        weight.normal_(0, 0.5)  # they start at 0
    aquarius.save_packed(network, "dit")
    mask = torch.tensor([[1, 0, 1, 0, 0], [1] * 5]).bool()
    inputs = torch.randn(2, 4, 5, 7), torch.tensor([900, 20]), torch.randn(2, 5, 16), mask
    found, expected = (model(*inputs) for model in both("dit"))
    assert calls.count("attention") == 4
    assert relative_error(found, expected) < 0.03


def test_any_module_s_attention_runs_on_the_kernel(calls):
    def network():
        torch.manual_seed(0)
        return diffusers.models.attention_processor.Attention(
            128, heads=2, residual_connection=False
        )

    aquarius.save_packed(aquarius.make_lowbit(network()), "model")
    native, dense = (aquarius.load_packed("model", b, into=network()) for b in ("native", "dense"))
    x, mask = torch.randn(2, 130, 128), -1e4 * (torch.rand(2, 1, 130) < 0.8)
    assert relative_error(native(x, None, mask), dense(x, None, mask)) < 0.03
    assert calls.count("attention") == 1
    F.scaled_dot_product_attention(*[x[None]] * 3)
    assert calls.count("attention") == 1


@pytest.mark.parametrize(
    ("options", "is_covered"),
    [
        ({"scale": 0.05}, True),
        ({"attn_mask": torch.arange(200).view(1, 1, 1, -1) < 50}, True),
        ({"attn_mask": torch.arange(400).view(1, 2, 1, -1) % 3 == 0}, False),
        ({"attn_mask": torch.ones(200, 200).tril().bool()}, False),
        ({"is_causal": True}, False),
    ],
)
def test_swapped_attention_is_torch_s_whatever_the_options(calls, options, is_covered):
    operands = torch.randn(3, 2, 2, 200, 32)
    with swapping("native", CPU, torch.float32):
        found = F.scaled_dot_product_attention(*operands, **options)
    assert relative_error(found, F.scaled_dot_product_attention(*operands, **options)) < 0.01
    assert bool(calls) == is_covered


@pytest.mark.parametrize(
    "options", [{"scale_factor": 2.0}, {"scale_factor": 2, "mode": "bilinear"}, {"size": (5, 7)}]
)
def test_swapped_enlarging_is_exactly_torch_s(options):
    x = torch.randn(2, 5, 3, 4)
    with swapping("native", CPU, torch.float32):
        found = F.interpolate(x, **options)
    assert torch.equal(found, F.interpolate(x, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_type_that_the_cpu_only_emulates_is_multiplied_in_float32(dtype):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args, kwargs=None):
            if "mm" in str(function) or "convolution" in str(function):
                seen.add(args[0].dtype)
            return function(*args, **kwargs or {})

    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(6, 4)).to(dtype)
    x, seen = torch.randn(1, 3, 8, 8).to(dtype), set()
    with Watch(), swapping("dense", CPU, dtype):
        found = network(x)
    assert seen == {dtype if dtype == fastest_dtype(CPU) else torch.float32}
    torch.testing.assert_close(found, network(x), atol=0.01, rtol=0.02)
