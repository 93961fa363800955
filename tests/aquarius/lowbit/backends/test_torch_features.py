"""A packed model under what torch offers for any module: compiling, autocast and hooks."""

import diffusers
import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from support import TINY_UNET, relative_error, seeded
from torch import nn
from torch.nn.modules import module as torch_module

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backends import BACKENDS, native
from discreta.aquarius.lowbit.backends.native.stand_ins import StandIn
from discreta.aquarius.lowbit.backends.swaps import unswapped

pytestmark = pytest.mark.filterwarnings("ignore:the int4 kernel")
others = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "dense"])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "unet.safetensors"
    torch.manual_seed(0)
    aquarius.save_packed(aquarius.build_unet(**TINY_UNET | {"block_out_channels": (32,)}), path)
    return path


def load(file, backend, into=None):
    if obstacle := BACKENDS[backend].module.obstacle(torch.device("cpu"), torch.float32):
        pytest.skip(obstacle)
    return aquarius.load_packed(file, backend, dtype=torch.float32, into=into)


def output(unet, **options):
    x, text = torch.randn(2, 4, 4, 6, generator=seeded()), torch.randn(2, 5, 32, generator=seeded())
    return unet(x, torch.tensor([500, 20]), text, **options).sample


def small():
    return nn.Sequential(
        nn.Conv2d(32, 32, 3, 2, 1), nn.Flatten(2), nn.AdaptiveAvgPool1d(64), nn.Linear(64, 5)
    )


@others
def test_each_kernel_compiles_in_one_graph_for_any_size(backend):
    aquarius.save_packed(aquarius.make_lowbit(small()), "small")
    model = load("small", backend, small())
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for shape in [(2, 32, 16, 16), (3, 32, 10, 12)]:
        x = torch.randn(shape)
        assert torch.equal(compiled(x), model(x))


def test_native_s_fused_blocks_compile_in_one_graph_with_a_lora_and_its_scale(file):
    unet, layer = load(file, "native"), "mid_block.attentions.0.transformer_blocks.0.attn2.to_q"
    factors = {"A": torch.randn(2, 32), "B": torch.randn(32, 2)}
    unet.load_lora_adapter({f"{layer}.lora_{key}.weight": value for key, value in factors.items()})
    torch.compiler.reset()
    compiled = torch.compile(unet, backend="eager", fullgraph=True)
    options = {"cross_attention_kwargs": {"scale": 0.5}}
    with unswapped():  # as the compiled model is
        expected = output(unet, **options)
    assert torch.equal(output(compiled, **options), expected)


@others
def test_autocast_gives_dense_s_type_and_values(file, backend):
    models = load(file, backend), load(file, "dense")
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = map(output, models)
    assert found.dtype == expected.dtype == torch.bfloat16
    assert relative_error(found, expected) < 0.05


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_hook_on_any_one_part_sees_on_native_what_it_sees_on_dense(file, kind):
    def seen(unet, name):
        calls = []
        register = getattr(unet.get_submodule(name), f"register_{kind}")
        with register(lambda _, inputs, *outputs: calls.extend([*inputs[:1], *outputs])):
            output(unet)
        return [value for value in calls if isinstance(value, torch.Tensor)]

    unet, dense = load(file, "native"), load(file, "dense")
    fused = output(unet)
    for name, _ in unet.named_modules():
        if name.startswith(("mid_block.attentions", "mid_block.resnets.0")):
            for found, expected in zip(seen(unet, name), seen(dense, name), strict=True):
                assert relative_error(found, expected) < 0.06, name
    assert torch.equal(output(unet), fused)


@others
def test_a_global_hook_sees_the_calls_that_it_sees_on_dense(file, backend):
    def called(unet):
        names, calls = {module: name for name, module in unet.named_modules()}, []
        with torch_module.register_module_forward_hook(lambda m, *_: calls.append(names[m])):
            output(unet)
        return calls

    assert called(load(file, backend)) == called(load(file, "dense"))


def test_a_hook_outlasts_a_move_and_can_still_be_removed(file):
    unet, calls = load(file, "unpack"), []
    handle = unet.mid_block.resnets[0].conv1.register_forward_hook(lambda *_: calls.append(1))
    output(unet.to(torch.bfloat16))
    handle.remove()
    output(unet)
    assert calls == [1]


def test_a_block_whose_part_was_replaced_runs_unfused(file):
    models = load(file, "native"), load(file, "dense")
    before = output(models[1])
    for unet in models:
        unet.mid_block.resnets[0].nonlinearity = nn.Tanh()
        unet.mid_block.attentions[0].transformer_blocks[0].norm3 = nn.Identity()
    found, expected = map(output, models)
    assert relative_error(found, expected) < 0.04 < relative_error(before, expected)


def test_a_block_of_another_version_of_diffusers_stays_as_it_is():
    blocks = nn.ModuleList(ResnetBlock2D(in_channels=64, temb_channels=None) for _ in range(2))
    del blocks[0].output_scale_factor
    native.fuse(blocks)
    assert [isinstance(block, StandIn) for block in blocks] == [False, True]


def test_what_needs_dense_weights_says_so_and_changes_nothing(file):
    unet = load(file, "unpack")
    before, attention = output(unet), unet.mid_block.attentions[0].transformer_blocks[0].attn1
    for call, message in [
        (unet.fuse_qkv_projections, "leave the call out"),
        (attention.fuse_projections, "backend='dense'"),
        (lambda: torch.cat([attention.to_q.weight]), "backend='dense'"),
        (lambda: unet.enable_layerwise_casting(torch.float8_e4m3fn), "cannot be cast"),
    ]:
        with pytest.raises(DiscretaError, match=message):
            call()
    assert torch.equal(output(unet), before)
    assert isinstance(unet, diffusers.UNet2DConditionModel)
