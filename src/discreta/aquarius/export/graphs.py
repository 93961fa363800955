"""From modules to ONNX files, in which no weight takes more bits than it needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import Tensor, nn

from discreta.aquarius.lowbit.packed_file import CODES_PER_BYTE
from discreta.aquarius.lowbit.packing import pack_base3, pack_signs
from discreta.aquarius.lowbit.quantizer import Quantized, as_groups
from discreta.errors import DiscretaError, first_line

# Opset 25 has 2-bit integers, but onnxruntime's WebGPU has neither them nor that opset's Transpose.
OPSET = 21
LowBitWeights = Mapping[str, Callable[[], Quantized]]
_JUST_OVER_ONE = 1 + 2**-10  # so that rounding takes no whole quotient below its value
_SMALL = 256  # values; such a tensor is not worth a Cast


class _Call(nn.Module):
    def __init__(
        self, model: nn.Module, function: Callable[..., Any], axes: list[list[str]]
    ) -> None:
        super().__init__()
        self.model = model
        self.function = function
        self.axes = axes

    def forward(self, *inputs: Tensor) -> Any:
        sizes: dict[str, int] = {}
        for tensor, names in zip(inputs, self.axes, strict=True):
            for name, size in zip(names, tensor.shape, strict=False):
                torch._check(sizes.setdefault(name, size) == size)  # tells the tracer so
        return self.function(self.model, *inputs)


def write_graph(
    path: Path,
    model: nn.Module,
    function: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    low_bit: LowBitWeights | None = None,
    with_any_tokens: Collection[str] = (),
) -> None:
    """Write `function(model, *inputs)`, for a batch of any size.

    `low_bit` gives some of the model's weights by key; its own values for them are not read.
    """
    axes = {name: ["batch", "tokens"][: 1 + (name in with_any_tokens)] for name in inputs}
    free = tuple(dict.fromkeys(range(len(own)), torch.export.Dim.DYNAMIC) for own in axes.values())
    try:
        with torch.no_grad():
            program: Any = torch.onnx.export(
                _Call(model, function, list(axes.values())).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(free,),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise DiscretaError(f"torch cannot export the model's {path.stem}: {cause}") from error
    graph = program.model.graph
    # As inputs they are out of the optimizer's reach, which would fold them into dense constants.
    held = {key: graph.initializers.pop(f"model.{key}", None) for key in low_bit or {}}
    for value in filter(None, held.values()):
        value.const_value = None
        graph.inputs.append(value)
    program.optimize()
    graph = program.model.graph
    for key, value in held.items():
        if low_bit and value is not None:
            graph.inputs.remove(value)
            _replace(value, _dequantized(graph, key, low_bit[key]()))
    for value in list(graph.initializers.values()):
        _narrow(graph, value)
    for value in (*graph.inputs, *graph.outputs):
        names = axes.get(value.name, ["batch"])
        value.shape = ir.Shape([*names, *value.shape[len(names) :]])
    for body in (graph, *program.model.functions.values()):
        for part in (body, *body.subgraphs(), *body.all_nodes()):
            part.metadata_props.clear()  # they hold stack traces, with this machine's paths
            part.doc_string = None
    program.save(path)


def _dequantized(graph: ir.Graph, name: str, weight: Quantized) -> list[ir.Node]:
    """Return standard operators that give the weight, from packed codes and a scale a group.

    The codes lie in rows, and a byte holds one of each row as its digits. Digit k of a byte b is
    floor(b / base^k) - base * floor(b / base^(k+1)), which float32 computes exactly.
    """
    mode, base, pack = (
        ("binary", 2, pack_signs) if weight.codes.all() else ("ternary", 3, pack_base3)
    )
    rows = CODES_PER_BYTE[mode]
    count = weight.codes.numel()
    scales = as_groups(weight.scales, rows).view(-1, 1)
    codes = as_groups(weight.codes, scales.numel() * weight.group_size).view(rows, -1)
    reciprocals = _JUST_OVER_ONE / base ** np.arange(rows)[:, None]
    digits = np.eye(rows) - base * np.eye(rows, k=1)
    spacing = 2 / (base - 1)  # of the codes, which run from -1 to 1
    nodes: list[ir.Node] = []

    def stored(key: str, values: Any, dtype: type = np.float32) -> ir.Value:
        known = graph.initializers.get(key)
        return known or _constant(graph, key, ir.tensor(np.asarray(values, dtype)))

    def sizes(*values: int) -> ir.Value:
        return stored(f"sizes{list(values)}", values, np.int64)

    def apply(operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(operator, inputs, attributes))
        return nodes[-1].outputs[0]

    # A Cast would be folded on loading. After this operator, the weight stays packed in memory.
    packed = stored(f"{name}.codes", pack(codes.T)[None], np.uint8)
    x = apply("DequantizeLinear", packed, stored("one", 1))
    x = apply("Floor", apply("Mul", x, stored(f"{mode}.reciprocals", reciprocals)))
    x = apply("Gemm", stored(f"{mode}.digits", spacing * digits), x, stored("minus_one", [-1]))
    x = apply("Reshape", x, sizes(-1, weight.group_size))
    x = apply("Mul", x, stored(f"{name}.scales", scales))
    if codes.numel() != count:
        x = apply("Slice", apply("Reshape", x, sizes(-1)), sizes(0), sizes(count))
    apply("Reshape", x, sizes(*weight.codes.shape))
    return nodes


def _narrow(graph: ir.Graph, value: ir.Value) -> None:
    """Store a float32 constant in 16 bits, if that loses nothing."""
    if value.dtype != ir.DataType.FLOAT or value.const_value.size < _SMALL or not value.uses():
        return
    wide = torch.tensor(value.const_value.numpy())
    for dtype, kind in (
        (torch.float16, ir.DataType.FLOAT16),
        (torch.bfloat16, ir.DataType.BFLOAT16),
    ):
        if torch.equal((narrow := wide.to(dtype)).float(), wide):
            bits = narrow.contiguous().view(torch.uint16).numpy().view(kind.numpy())
            stored = _constant(graph, f"{value.name}.16_bits", ir.Tensor(bits, kind))
            del graph.initializers[value.name]
            _replace(value, [ir.node("Cast", [stored], {"to": ir.DataType.FLOAT})])
            return


def _constant(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    kind = ir.TensorType(tensor.dtype)
    tensor.name = name
    value = ir.Value(name=name, shape=tensor.shape, type=kind, const_value=tensor)
    graph.register_initializer(value)
    return value


def _replace(value: ir.Value, nodes: list[ir.Node]) -> None:
    """Give the users of `value` the last node's output, computed just before the first of them."""
    if not (users := set(value.consumers())):
        return
    graph = next(iter(users)).graph
    first = next(iter(users)) if len(users) == 1 else next(n for n in graph if n in users)
    for number, node in enumerate(nodes, len(graph)):
        node.name = node.outputs[0].name = f"w{number}"  # a layer's own name would swell the file
    graph.insert_before(first, nodes)
    value.replace_all_uses_with(nodes[-1].outputs[0])
