"""A function's calls of the kernel, recorded so that they can be made again on other inputs."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from discreta.aquarius.lowbit.backends.native import library
from discreta.aquarius.lowbit.backends.native.structs import CPU

_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default)
_WORD = 8  # the size of every field of a job
_LINE = 64
_ABSOLUTE, _ARENA, _OUTPUT = range(3)  # the inputs follow


class Recording(NamedTuple):
    steps: list[tuple[library.Library, str, type[ctypes.Structure], int]]
    """Each call's library and function, and the type and the place of its job."""
    words: np.ndarray
    """All the jobs, one after another."""
    origins: np.ndarray
    """What each word counts from: zero, the arena, the output, or one of the inputs."""
    arena_bytes: int
    """The size of the memory in which the calls pass results to one another."""
    output_shape: torch.Size

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        """The inputs must have the shapes and the types that were recorded, and be contiguous."""
        arena = torch.empty(self.arena_bytes, dtype=torch.uint8, device=CPU)
        output = torch.empty(self.output_shape, dtype=torch.float32, device=CPU)
        addresses = np.array([0, *map(Tensor.data_ptr, (arena, output, *inputs))])
        jobs = memoryview(self.words + addresses[self.origins])
        for kernel, name, kind, place in self.steps:
            kernel.call(name, kind.from_buffer(jobs, place))
        return output


class _Watch(TorchDispatchMode):
    """Keeps each tensor that is allocated, and notes whether torch computes anything."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []
        self.has_computed = False

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _ALLOCATIONS:
            self.allocated.append(result)
        elif not function.is_view:
            self.has_computed = True
        return result


def record(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], weights: Sequence[Tensor]
) -> tuple[Tensor, Recording | None]:
    """Return `function(*inputs)`, and a recording if the kernel did all of its work."""
    inputs = [None if x is None else x.clone() for x in inputs]  # so that no two share memory
    with _Watch() as watch, library.listening() as calls:
        output = function(*inputs)
    temporaries = [x for x in watch.allocated if x.data_ptr() != output.data_ptr()]
    is_fresh = len(temporaries) < len(watch.allocated) and output.is_contiguous()
    if watch.has_computed or not is_fresh or output.nbytes < output.untyped_storage().nbytes():
        return output, None
    ends = [output, *(x for x in inputs if x is not None)]
    return output, _relocatable(calls, temporaries, ends, weights)


def _relocatable(
    calls: library.Calls, temporaries: list[Tensor], ends: list[Tensor], weights: Sequence[Tensor]
) -> Recording | None:
    """Turn the pointers into offsets. `ends` are the output and the inputs."""
    words = np.concatenate([np.frombuffer(bytes(job), np.int64) for _, _, job in calls])
    sizes = [ctypes.sizeof(job) // _WORD for _, _, job in calls]
    step_of_word = np.repeat(np.arange(len(calls)), sizes)
    is_pointer = np.concatenate([_pointer_mask(type(job)) for _, _, job in calls])
    unclaimed = is_pointer & (words != 0)

    def claim(tensor: Tensor) -> np.ndarray:
        """Return the numbers of the words that point into a tensor."""
        start = tensor.data_ptr()
        found = np.flatnonzero(unclaimed & (start <= words) & (words < start + tensor.nbytes))
        unclaimed[found] = False
        return found

    origins = np.full(len(words), _ABSOLUTE)
    arena = _Arena()
    for tensor in temporaries:
        if len(found := claim(tensor)):
            place = arena.take(tensor.nbytes, *step_of_word[found[[0, -1]]])
            words[found] += place - tensor.data_ptr()
            origins[found] = _ARENA
    for origin, tensor in enumerate(ends, _OUTPUT):
        found = claim(tensor)
        words[found] -= tensor.data_ptr()
        origins[found] = origin
    for tensor in weights:
        claim(tensor)
    if unclaimed.any():  # some tensor came from elsewhere, or what seemed a view was a copy
        return None
    places = (np.cumsum([0, *sizes[:-1]]) * _WORD).tolist()
    steps = [
        (kernel, name, type(job), place)
        for (kernel, name, job), place in zip(calls, places, strict=True)
    ]
    return Recording(steps, words, origins, arena.size, ends[0].shape)


@cache
def _pointer_mask(kind: Any) -> list[bool]:
    if not issubclass(kind, ctypes.Structure):
        return [kind is ctypes.c_void_p]
    return [is_pointer for field in kind._fields_ for is_pointer in _pointer_mask(field[1])]


class _Arena:
    """Gives out memory that is used again as soon as it can be, and so stays in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: list[tuple[int, int, int]] = []

    def take(self, size: int, first_step: int, last_step: int) -> int:
        """Return the first place that is free from the first step to the last."""
        size += -size % _LINE + _LINE  # off a power of two
        place = 0
        for start, end, needed_until in sorted(self._taken):
            if needed_until >= first_step and start < place + size:
                place = max(place, end)
        self._taken.append((place, place + size, last_step))
        self.size = max(self.size, place + size)
        return place
