import pytest
import torch
from support import relative_error

from discreta.aquarius.lowbit.backends import integers
from discreta.aquarius.lowbit.quantizer import Quantized, quantize


@pytest.mark.parametrize("group", [1, 20, 32, 128, 1000])
@pytest.mark.parametrize("shape", [(5, 256), (7, 320), (3, 7, 3, 3), (2, 3)], ids=str)
def test_spans_hold_the_weight_and_the_fold_is_within_half_a_unit_of_it(shape, group):
    weight = quantize(torch.randn(shape), group_size=group)
    dense = weight.dequantize().flatten(1)
    spans = integers.in_spans(weight)
    whole = (spans.codes * spans.scales.float().repeat_interleave(spans.length, 2)).sum(0)
    assert torch.equal(whole[:, : dense.shape[1]], dense)
    assert not whole[:, dense.shape[1] :].any()
    fold = integers.fold(spans)
    assert ((fold.as_bytes() - whole / fold.units[:, None]).abs() <= 0.5).all()


@pytest.mark.parametrize(
    ("scales", "is_faithful"),
    [([1, 0.3], True), ([1, 0], True), ([0, 0], True), ([1, 0.02], False), ([1] * 520, False)],
)
def test_a_fold_is_unfaithful_if_scales_are_too_unequal_or_sums_too_long(scales, is_faithful):
    codes = torch.ones(1, 128 * len(scales), dtype=torch.int8)
    weight = Quantized(codes, torch.tensor(scales).half(), 128)
    assert integers.fold(integers.in_spans(weight)).is_faithful == is_faithful


@pytest.mark.parametrize("tokens", [1, 128])
@pytest.mark.parametrize("rounded", [integers.round_tokens, integers.round_images])
def test_each_image_s_own_loud_channels_are_exact_and_do_not_drown_the_rest(rounded, tokens):
    quiet = torch.rand(2, tokens, 300) * 2 - 1
    loud = torch.zeros_like(quiet)
    loud[0, :, [3, 200]] = 500
    loud[1, :, 7] = -80
    x = quiet + loud
    found = rounded(x).values().view_as(x)
    assert torch.equal(found[loud != 0], x[loud != 0])
    assert 0.002 < relative_error(found - loud, quiet) < 0.005
    assert torch.equal(rounded(x[1:]).values().view_as(x[1]), found[1])


def test_nothing_needs_a_value_from_the_device():
    codes = torch.empty(5, 50, dtype=torch.int8, device="meta")
    weight = Quantized(codes, codes.new_empty(2, dtype=torch.float16), 128)
    assert integers.fold(integers.in_spans(weight)).as_bytes().shape == (5, 128)
    assert integers.round_tokens(torch.empty(2, 70, 50, device="meta")).values().shape == (
        4,
        64,
        50,
    )
