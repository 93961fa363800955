import math
import random

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from support import relative_error

from discreta.aquarius.lowbit.backends.native.attention import attend, rotary_turns

# Three layouts of [B, heads, tokens, width]: as it is, the tokens adjacent, and the heads inside.
LAYOUTS = [(2, 2), (2, 3), (1, 2)]
IN_16_BITS, IN_8_BITS = 1e-2, 2.5e-2


def expected(queries, keys, values, bias=None):
    mask = None if bias is None else bias.double()[:, None, None]
    operands = (x.double() for x in (queries, keys, values))
    return F.scaled_dot_product_attention(*operands, mask, scale=queries.shape[3] ** -0.5)


def found(kernel, queries, *others, **options):
    return attend(kernel.path, queries, *others, queries.shape[3] ** -0.5, **options)


def laid_out(x, axes):
    return x.transpose(*axes).contiguous().transpose(*axes)


def test_it_is_torch_s_attention_at_any_size_and_layout_with_any_threads(kernel):
    for seed in range(40):
        chance = random.Random(seed)
        torch.set_num_threads(chance.randint(1, 3))
        images, heads = chance.randint(1, 2), chance.randint(1, 2)
        width = chance.choice([1, 5, 8, 32, 40, 160])
        count = chance.choice([1, 2, 7, 77, 128, 129, 300, 1027])
        queries = torch.randn(images, heads, chance.choice([1, 15, 49, 130]), width)
        keys, values = torch.randn(2, images, heads, count, width) + chance.choice([0, 3])
        operands = [laid_out(x, chance.choice(LAYOUTS)) for x in (queries, keys, values)]
        hidden = torch.arange(count) > torch.randint(count, (images, 1))
        bias = None if seed % 2 else -1e4 * hidden
        mixed = found(kernel, *operands, bias=bias)
        error = relative_error(mixed, expected(*operands, bias))
        assert error < (IN_16_BITS if count < 1024 else IN_8_BITS), seed
        torch.set_num_threads(1)
        last = found(kernel, *(x[-1:] for x in operands), bias=None if seed % 2 else bias[-1:])
        assert torch.equal(last, mixed[-1:])


def test_loud_channels_of_keys_and_values_drown_no_others(kernel):
    queries, (keys, values) = torch.randn(1, 1, 20, 32), torch.randn(2, 1, 1, 1100, 32)
    keys[..., 3] += 500
    keys[..., 4] *= 300
    queries[..., 4] /= 300
    values[..., 0] *= 1000
    operands = queries, keys, values
    error = relative_error(found(kernel, *operands)[..., 1:], expected(*operands)[..., 1:])
    assert error < IN_8_BITS


def test_many_faint_keys_beside_a_strong_one_still_count(kernel):
    keys, values = torch.zeros(1, 1, 1024, 1), torch.ones(1, 1, 1024, 1)
    keys[:, :, ::128] = 6.5  # the others weigh 1/665 of it each, and a sixth of all together
    values[:, :, ::128] = 0
    operands = torch.ones(1, 1, 1, 1), keys, values
    assert relative_error(found(kernel, *operands), expected(*operands)) < 0.05


@pytest.mark.parametrize("axes", LAYOUTS)
def test_turns_are_diffusers_rms_norm_and_rotary_positions(kernel, axes):
    *normed, values = operands = [laid_out(x, axes) for x in 3 * torch.randn(3, 2, 2, 141, 12)]
    angles = 3 * torch.randn(141, 6).repeat_interleave(2, 1)
    tables, gains = (angles.cos(), angles.sin()), 0.5 + torch.rand(2, 12)
    queries, keys = (
        apply_rotary_emb(F.rms_norm(x, [12], gain, 2.0), tables)
        for x, gain in zip(normed, gains, strict=True)
    )
    mixed = found(kernel, *operands, turns=rotary_turns(*tables, gains), epsilon=2.0)
    assert relative_error(mixed, expected(queries, keys, values)) < IN_16_BITS


@pytest.mark.parametrize("count", [260, 1030])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_extreme_inputs_of_any_size_overflow_no_sum(kernel, size, count):
    x = torch.full((1, 1, count, 64), float(size))
    x[:, :, 0] = -size
    operands = x[:, :, :2], x, x
    assert relative_error(found(kernel, *operands) / size, expected(*operands) / size) < 1e-3


@pytest.mark.parametrize("hidden", [-1e4, -math.inf])
def test_padding_a_text_for_a_longer_neighbour_changes_no_bit(kernel, hidden):
    queries, keys, values = torch.randn(3, 1, 2, 150, 8)
    bias = torch.where(torch.arange(150) < 7, 0, hidden)[None]
    alone = found(kernel, queries, keys[:, :, :7], values[:, :, :7])
    assert torch.equal(found(kernel, queries, keys, values, bias=bias), alone)


def test_a_query_whose_keys_are_all_hidden_gets_zero_as_in_torch(kernel):
    operands = torch.randn(3, 2, 1, 9, 8)
    bias = torch.tensor([[-math.inf] * 9, [-math.inf] * 8 + [0]])
    mixed = found(kernel, *operands, bias=bias)
    assert relative_error(mixed, expected(*operands, bias)) < IN_16_BITS


@pytest.mark.parametrize("which", range(4))
def test_a_nan_comes_out_as_nan_and_spares_the_other_image(kernel, which):
    *operands, bias = given = [*torch.randn(3, 2, 1, 140, 8), torch.zeros(2, 140)]
    given[which][1].view(140, -1)[135, 0] = math.nan
    mixed = found(kernel, *operands, bias=bias)
    assert mixed[1, 0, 135, 0].isnan()
    assert mixed[0].isfinite().all()


def test_tensors_that_do_not_fit_together_are_refused(kernel):
    x = torch.randn(1, 2, 6, 4)
    for operands, options in [
        ((x, x[:, :1], x[:, :1]), {}),
        ((x, x, x[:, :, :4]), {}),
        ((x.half(), x, x), {}),
        ((x, x[:, :, :0], x[:, :, :0]), {}),
        ([x[..., ::2]] * 3, {}),
        ((x, x, x), {"turns": torch.ones(2, 2, 4, 5)}),
    ]:
        with pytest.raises(ValueError, match=r"native kernel|cannot attend"):
            found(kernel, *operands, **options)
