"""Running a fused block without its Python, much as a CUDA graph does.

On a small image, checking the tensors and filling in the jobs is a large part of a block's time. So
the first call with each shape is recorded, and later ones only move the jobs' pointers.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import repeat
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from discreta.aquarius.lowbit.backends.native.recording import Recording, record
from discreta.aquarius.lowbit.backends.operators import is_traced
from discreta.aquarius.lowbit.backends.swaps import unswapped

_MOST_VALUES = 2**19  # in an input; for more, the Python does not show
_MOST_RECORDINGS = 4  # of one method


class _Recordings:
    """Those of one method, with the attributes, parts and tensors that its block had."""

    def __init__(self, block: nn.Module, unused: Sequence[nn.Module | None]) -> None:
        entries = [
            (held, name, value)
            for module in block.modules()
            if module not in unused
            for held in (vars(module), module._modules, module._parameters, module._buffers)
            for name, value in held.items()
            if not name.startswith("_") and not (isinstance(value, nn.Module) and value in unused)
        ]
        self._holders, self._names, self._values = zip(*entries, strict=True)
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        # These keep the memory, so that nothing else can come to have its address.
        self.weights = [tensor.detach() for tensor in self._tensors]
        self.by_shapes: dict[object, Recording | None] = {}

    def are_current(self) -> bool:
        values = map(dict.get, self._holders, self._names, repeat(...))
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return all(map(operator.is_, values, self._values)) and addresses == self._addresses


# They are kept beside the blocks, so that no copy or pickle of one has them.
_KEPT: WeakKeyDictionary[nn.Module, dict[str, _Recordings]] = WeakKeyDictionary()


def replayed(
    block: nn.Module,
    method: Callable[..., Tensor],
    *inputs: Tensor | None,
    unused: Sequence[nn.Module | None] = (),
) -> Tensor:
    """Return `method(*inputs)`, which may read all of the block but the parts that are `unused`."""
    given = [x for x in inputs if x is not None]
    if is_traced() or not _are_small(given):
        return method(*inputs)
    with unswapped():
        kept = _KEPT.setdefault(block, {})
        own = kept.get(method.__name__)
        if own is None or not own.are_current():
            own = kept[method.__name__] = _Recordings(block, unused)
        shapes = tuple(None if x is None else (x.shape, x.dtype) for x in inputs)
        if recording := own.by_shapes.get(shapes):
            return recording.replay(given)
    if shapes in own.by_shapes:  # torch does some of the work
        return method(*inputs)
    output, recording = record(method, inputs, own.weights)
    own.by_shapes = dict([*own.by_shapes.items(), (shapes, recording)][-_MOST_RECORDINGS:])
    return output


def _are_small(inputs: Sequence[Tensor]) -> bool:
    with unswapped():
        return all(x.is_cpu and x.is_contiguous() and x.numel() <= _MOST_VALUES for x in inputs)


def forget(block: nn.Module) -> None:
    """Drop a block's recordings, and with them their hold on its weights."""
    _KEPT.pop(block, None)
