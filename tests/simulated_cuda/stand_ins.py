"""The kernels in which CUDA differs from the CPU. They take and return CPU tensors."""

from functools import partial

import torch

from simulated_cuda.memory import GARBAGE, mapped, tensors_in

aten = torch.ops.aten
STAND_INS = {}


def _stands_in_for(*operators):
    def register(function):
        STAND_INS.update({operator: partial(function, operator) for operator in operators})

    return register


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _one_type(operator, arguments):
    types = {tensor.dtype for tensor in tensors_in(arguments)}
    _require(len(types) == 1, f"{operator} expected tensors of one type, but found {types}")
    return types.pop()


@_stands_in_for(aten.empty.memory_format, aten.empty_strided.default)
def _empty(operator, *arguments, **options):
    tensor = operator(*arguments, **options)
    tensor.untyped_storage().fill_(GARBAGE)
    return tensor


@_stands_in_for(
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)
def _product(operator, *arguments, **options):
    """CUDA multiplies no integers here, and adds up the products of 16-bit numbers in 32 bits."""
    dtype = _one_type(operator, arguments)
    _require(dtype.is_floating_point or dtype.is_complex, f"{operator} not implemented for {dtype}")
    if dtype.itemsize > 2:
        return operator(*arguments, **options)
    results = operator(*mapped(torch.Tensor.float, arguments), **options)
    return mapped(lambda result: result.to(dtype), results)


@_stands_in_for(aten.native_layer_norm.default, aten.native_group_norm.default)
def _norm(operator, *arguments):
    """The CPU takes a 16-bit input with float32 weights, and CUDA does not."""
    _one_type(operator, arguments)
    return operator(*arguments)


@_stands_in_for(aten._softmax.default, aten._log_softmax.default)
def _softmax(operator, x, dim, half_to_float):
    return operator(x.float() if half_to_float else x, dim, False)


@_stands_in_for(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def _softmax_backward(operator, gradient, output, dim, input_dtype):
    return operator(gradient, output, dim, output.dtype).to(input_dtype)


@_stands_in_for(aten._fused_rms_norm.default)
def _rms_norm(_, x, shape, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    factor = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * factor * (1 if weight is None else weight)).to(x.dtype), factor


@_stands_in_for(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(_, gradient, x, shape, factor, weight, wanted):
    normed = x * factor
    scaled = gradient.to(factor.dtype) * (1 if weight is None else weight)
    along = (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    of_weight = (gradient * normed).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return ((scaled - normed * along) * factor).to(x.dtype), of_weight


@_stands_in_for(aten._int_mm.default)
def _int8_product(_, left, right):
    _require(left.dtype == right.dtype == torch.int8, "_int_mm takes int8")
    _require(len(left) > 16, f"self.size(0) needs to be greater than 16, but got {len(left)}")
    _require(
        all(size > 0 and size % 8 == 0 for size in right.shape),
        f"mat2's sizes need to be positive multiples of 8, but got {tuple(right.shape)}",
    )
    return (left.double() @ right.double()).int()  # exact, on any CPU


@_stands_in_for(aten._convert_weight_to_int4pack.default)
def _int4_layout(_, pairs, tiles):
    """The result has CUDA's shape. Its order, which only the product reads, is left as it is."""
    outputs, inputs = len(pairs), 2 * pairs.shape[1]
    _require(pairs.dtype == torch.uint8 and pairs.is_contiguous(), "expected contiguous uint8")
    _require(tiles in (2, 4, 8), "innerKTiles must be 2, 4 or 8")
    _require(outputs % 8 == inputs % (16 * tiles) == 0, "the weight does not fill its tiles")
    return pairs.clone().view(torch.int32).view(outputs // 8, -1, 32, tiles // 2)


@_stands_in_for(aten._weight_int4pack_mm.default)
def _int4_product(_, rows, packed, group, scales_and_zeros):
    pairs = packed.view(8 * len(packed), -1).view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1)
    _require(rows.dtype == scales_and_zeros.dtype == torch.bfloat16, "expected bfloat16")
    _require(rows.ndim == 2 and rows.is_contiguous(), "expected a contiguous matrix")
    _require(group in (32, 64, 128, 256), "qGroupSize must be 32, 64, 128 or 256")
    expected = (rows.shape[1] / group, len(codes), 2)
    _require(scales_and_zeros.shape == expected, f"qScaleAndZeros must be {expected}")
    scales, zeros = scales_and_zeros.float().repeat_interleave(group, 0).unbind(2)
    weight = ((codes.T.float() - 8) * scales + zeros).bfloat16()
    return (rows.float() @ weight.float()).bfloat16()
