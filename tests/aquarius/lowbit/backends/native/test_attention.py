import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from discreta.aquarius.lowbit.backends.native.attention import attend


def expected(queries, keys, values, heads, bias=None):
    split = (t.double().unflatten(1, (heads, -1)).mT for t in (queries, keys, values))
    mask = None if bias is None else bias.double()[:, None, None]
    return F.scaled_dot_product_attention(*split, mask, scale=0.3).mT.flatten(1, 2)


def test_it_is_torch_s_attention_at_any_size_with_any_threads(kernel):
    for seed in range(40):
        chance = random.Random(seed)
        torch.set_num_threads(chance.randint(1, 3))
        images, heads, width = (
            chance.randint(1, 2),
            chance.randint(1, 3),
            chance.choice([1, 5, 8, 32, 40, 160]),
        )
        queries = torch.randn(images, heads * width, chance.choice([1, 15, 49, 130, 257]))
        count = chance.choice([1, 2, 7, 77, 128, 129, 300])
        keys, values = torch.randn(2, images, heads * width, count) + chance.choice([0, 3])
        bias = (
            None
            if seed % 2
            else -1e4 * (torch.arange(count) >= torch.randint(count, (images, 1)) + 1)
        )
        found = attend(kernel, queries, keys, values, heads, 0.3, bias)
        assert relative_error(found, expected(queries, keys, values, heads, bias)) < 5e-3, seed
        torch.set_num_threads(1)
        last = attend(
            kernel,
            queries[-1:],
            keys[-1:],
            values[-1:],
            heads,
            0.3,
            None if bias is None else bias[-1:],
        )
        assert torch.equal(last, found[-1:])


@pytest.mark.parametrize("value", [0, 1, -7, 1e15])
def test_equal_inputs_of_any_size_give_that_value_and_overflow_no_sum(kernel, value):
    x = torch.full((1, 64, 260), float(value))
    torch.testing.assert_close(attend(kernel, x, x, x, 1, 0.3), x, rtol=1e-4, atol=0)


@pytest.mark.parametrize("which", range(4))
def test_a_nan_comes_out_as_nan_and_spares_the_other_image(kernel, which):
    *inputs, bias = given = [*torch.randn(3, 2, 16, 140), torch.zeros(2, 140)]
    given[which][1].view(-1)[135] = math.nan
    found = attend(kernel, *inputs, 2, 0.3, bias)
    assert found[1, 0, 135].isnan()
    assert found[0].isfinite().all()


def test_tensors_that_do_not_fit_together_are_refused(kernel):
    x = torch.randn(1, 8, 5)
    for arguments in [
        (x, x, x, 3),
        (x, x[:, :4], x, 2),
        (x, x, x[..., :4].clone(), 2),
        (x.half(), x, x, 2),
        (x, x[..., :0], x[..., :0], 2),
    ]:
        with pytest.raises(ValueError, match=r"native kernel|cannot attend"):
            attend(kernel, *arguments, 1.0)
