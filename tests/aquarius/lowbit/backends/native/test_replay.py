import gc
import pickle
import weakref

import pytest
import torch
from diffusers import UNet2DModel
from support import TINY_UNET
from torch import nn

from discreta import aquarius
from discreta.aquarius.lowbit.backends.native import recording, replay
from discreta.aquarius.networks.fused_unet import FusedResnet, FusedTransformer, FusedUpsample


@pytest.fixture
def unet(kernel):
    model = aquarius.build_unet(**TINY_UNET | {"transformer_layers_per_block": 2})
    aquarius.save_packed(model, "unet")
    return aquarius.load_packed("unet", "native")


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each replay."""
    made, stock = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda *a: made.append(1) or stock(*a))
    return made


def inputs(images=2, height=6, width=10, words=5):
    return torch.randn(images, 4, height, width), torch.tensor(300), torch.randn(images, words, 32)


def unrecorded(model, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_MOST_VALUES", 0)
        return model(*arguments, **options).sample


def fused_blocks(model):
    return [
        m for m in model.modules() if isinstance(m, FusedResnet | FusedTransformer | FusedUpsample)
    ]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_every_block_is_replayed_to_the_bit_on_new_inputs_of_any_shape(unet, replays, context):
    mask = torch.arange(5) < torch.tensor([[2], [5]])
    cases = [((), {}), ((1, 8, 14, 3), {}), ((), {"encoder_attention_mask": mask})]
    with context():
        for sizes, options in cases:
            unet(*inputs(*sizes), **options)
        for sizes, options in cases:
            replays.clear()
            arguments = inputs(*sizes)
            found = unet(*arguments, **options).sample
            assert len(replays) == len(fused_blocks(unet))
            assert torch.equal(found, unrecorded(unet, *arguments, **options))


def first_transformer(unet):
    return unet.down_blocks[0].attentions[0].transformer_blocks[0]


def swap_two_layers(unet):
    attention = first_transformer(unet).attn2
    attention.to_k, attention.to_v = attention.to_v, attention.to_k


def give_a_bias(unet):
    layer = first_transformer(unet).attn1.to_v
    layer.bias = nn.Parameter(torch.ones(layer.out_features))


CHANGES = {
    "in place": lambda unet: first_transformer(unet).norm1.weight.mul_(2),
    "data": lambda unet: setattr(
        weight := first_transformer(unet).norm1.weight, "data", 2 * weight
    ),
    "an attribute": lambda unet: setattr(unet.mid_block.resnets[0].norm1, "eps", 1.0),
    "a part": lambda unet: setattr(unet.mid_block.resnets[0], "norm1", nn.GroupNorm(1, 64).eval()),
    "two layers": swap_two_layers,
    "a new parameter": give_a_bias,
    "a hook": lambda unet: first_transformer(unet).ff.register_forward_hook(lambda m, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_block_shows_in_the_next_call(unet, change):
    arguments = inputs()
    before = [unet(*arguments).sample for _ in range(2)][1]
    CHANGES[change](unet)
    expected = unrecorded(unet, *arguments)
    assert not torch.equal(expected, before)
    assert all(torch.equal(unet(*arguments).sample, expected) for _ in range(2))


def test_inputs_that_were_one_tensor_when_recorded_may_differ_later(unet, replays):
    block, time = unet.up_blocks[0].resnets[0], torch.randn(1, 128)
    x, other = torch.randn(2, 1, 64, 4, 4)
    expected = block(torch.cat([x, other], 1), time)
    block.fused(x, time, x)
    assert torch.equal(block.fused(x, time, other), expected)
    assert len(replays) == 1


def test_a_block_in_which_torch_computes_is_never_replayed(kernel, replays):
    kinds = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = UNet2DModel(block_out_channels=(64,), layers_per_block=1, **kinds)
    aquarius.save_packed(aquarius.make_lowbit(model, skip=["conv_in", "conv2", "to_out"]), "unet")
    model = aquarius.load_packed("unet", "native")
    for x in torch.randn(2, 1, 3, 16, 16):
        assert torch.equal(model(x, 5).sample, unrecorded(model, x, 5))
    assert not replays


def test_recordings_do_not_outlive_a_block_or_get_into_its_pickle(unet):
    block = unet.mid_block.resnets[0]
    size = len(pickle.dumps(block))
    unet(*inputs())
    assert len(pickle.dumps(block)) == size
    codes = weakref.ref(block.conv1.codes)
    unet.to(torch.bfloat16)
    gc.collect()
    assert codes() is None
