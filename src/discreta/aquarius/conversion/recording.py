"""A denoiser's calls and outputs, recorded on disk while its pipeline draws.

They hold whatever the pipeline conditions on, at the timesteps and scales of its own scheduler, so
nothing here knows a family of models.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.calls import Call, first_tensor
from discreta.errors import DiscretaError
from discreta.tensor_file import TensorFormat

CALLS = TensorFormat("discreta.calls")


@contextmanager
def recording(denoiser: nn.Module, path: Path) -> Iterator[None]:
    """Write the calls that `denoiser` gets inside the block to one file."""
    tensors: dict[str, Tensor] = {}
    calls: list[Any] = []

    def keep(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        output = first_tensor(output)
        if not output.isfinite().all():
            raise DiscretaError(f"the teacher's output is not finite in {output.dtype}")
        calls.append(_encoded([args, kwargs, output], tensors))

    with denoiser.register_forward_hook(keep, with_kwargs=True):
        yield
    if not calls:
        raise DiscretaError("the pipeline drew without calling its denoiser")
    CALLS.write(path, tensors, {"calls": calls})


class Recorded(Sequence[Call]):
    """The calls in some files, each read when it is asked for. 16-bit floats come as `dtype`."""

    def __init__(self, files: Sequence[Path], dtype: torch.dtype = torch.float32) -> None:
        self._places = [(file, n) for file in files for n in range(len(CALLS.peek(file)["calls"]))]
        self._verified: set[Path] = set()
        self._types = dict.fromkeys([torch.float16, torch.bfloat16], dtype)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        return self.with_output(index, torch.device("cpu"))[0]

    def with_output(self, index: int, device: torch.device) -> tuple[Call, Tensor]:
        file, number = self._places[index]
        tensors, header = CALLS.read(file, verify=file not in self._verified)
        self._verified.add(file)

        def read(name: str) -> Tensor:
            return tensors[name].to(device, self._types.get(tensors[name].dtype), copy=True)

        args, kwargs, output = _decoded(header["calls"][number], read)
        return Call(args, kwargs), output


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON. Its tensors join `tensors`, where the text's stand once for all."""
    match value:
        case Tensor():
            return {"tensor": _stored_name(value.detach().cpu(), tensors)}
        case list():
            return [_encoded(item, tensors) for item in value]
        case tuple():
            return {"tuple": _encoded(list(value), tensors)}
        case dict():
            return {"dict": {key: _encoded(item, tensors) for key, item in value.items()}}
        case None | bool() | int() | float() | str():
            return value
    raise DiscretaError(
        f"the pipeline hands its denoiser a {type(value).__name__}, and convert can record only "
        "tensors and plain values"
    )


def _stored_name(tensor: Tensor, tensors: dict[str, Tensor]) -> str:
    for name, stored in tensors.items():
        if stored.dtype == tensor.dtype and torch.equal(stored, tensor):
            return name
    name = str(len(tensors))
    tensors[name] = tensor.clone()
    return name


def _decoded(value: Any, read: Callable[[str], Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return read(name)
        case list():
            return [_decoded(item, read) for item in value]
        case {"tuple": items}:
            return tuple(_decoded(items, read))
        case {"dict": items}:
            return {key: _decoded(item, read) for key, item in items.items()}
    return value
