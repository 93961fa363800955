"""The container of every checkpoint and model: safetensors with a version and a checksum."""

import hashlib
import json
import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, TensorSpec, safe_open
from safetensors.torch import _getdtype
from torch import Tensor

from discreta.errors import DamagedFileError, DiscretaError
from discreta.files import existing, replacing
from discreta.versions import Format

_MAP_NORESERVE = 0x4000  # which Python names only from 3.13 on


class TensorFormat(Format):
    """A kind of file. Its `config` is a JSON object, kept in the safetensors metadata."""

    def write(
        self,
        path: Path,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        reserved: bool = False,
        values: Iterable[Tensor] | None = None,
    ) -> None:
        """Write one tensor at a time, so that the host never holds them all.

        If there are `values`, they are the tensors' contents, in the order of the sorted names.
        """
        names, entries, text = sorted(tensors), _entries(tensors), json.dumps(config)
        digest = hashlib.sha256(text.encode())
        metadata = {"format": self.name, "format_version": str(self.version), "config": text}

        def header() -> bytes:
            own = {"__metadata__": metadata | {"checksum": digest.hexdigest()}}
            content = json.dumps(own | entries, separators=(",", ":")).encode()
            content += b" " * (-len(content) % 8)
            return len(content).to_bytes(8, "little") + content

        start = len(header())
        with replacing(path, reserved) as scratch, scratch.open("wb") as file:
            for name, value in zip(names, values or (tensors[n] for n in names), strict=True):
                file.seek(start + entries[name]["data_offsets"][0])
                file.write(_digested(digest, name, value))
            file.seek(0)
            file.write(header())

    def read(self, path: Path, verify: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors, which are memory-mapped, and the config. To verify reads them all."""
        with open_tensors(path) as file:
            metadata = self._metadata(path, file)
            if _exceeds_memory(path):
                tensors = _mapped_unreserved(path, file)
            else:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if verify and checksum(tensors, metadata.get("config", "")) != metadata.get("checksum"):
            raise DamagedFileError(f"{path}: the file is damaged: its checksum does not match")
        return tensors, self._config(path, metadata)

    def peek(self, path: Path) -> dict[str, Any]:
        """Return the config alone, unverified."""
        with open_tensors(path) as file:
            return self._config(path, self._metadata(path, file))

    def _metadata(self, path: Path, file: Any) -> dict[str, str]:
        metadata = file.metadata() or {}
        if (found := metadata.get("format")) != self.name:
            raise DamagedFileError(f"{path}: not a {self.name} file; its format is {found!r}")
        self.check(metadata.get("format_version", ""), path)
        return metadata

    def _config(self, path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
        return self.upgraded(_parse_config(path, metadata), metadata["format_version"], path)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    if not existing(path).is_file():
        raise DiscretaError(f"{path}: expected a file, and this is a folder")
    try:
        with safe_open(path, "pt", backend="pread" if _exceeds_memory(path) else "mmap") as file:
            yield file
    except (SafetensorError, RuntimeError) as error:
        raise DamagedFileError(f"{path}: truncated, damaged or not safetensors: {error}") from error
    except OSError as error:
        raise DiscretaError(f"{path}: cannot read: {error}") from error


def _exceeds_memory(path: Path) -> bool:
    """Linux refuses to map such a file as torch does, with memory reserved for changes to it."""
    if sys.platform != "linux":
        return False
    return path.stat().st_size >= os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _mapped_unreserved(path: Path, file: Any) -> dict[str, Tensor]:
    """Return the tensors of `file`, which has checked that they follow the header without a gap."""
    with path.open("rb") as opened:
        content = mmap.mmap(opened.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    tensors, start = {}, 8 + int.from_bytes(content[:8], "little")
    for name in file.offset_keys():
        entry = file.get_slice(name)
        dtype, shape = _getdtype(entry.get_dtype()), torch.Size(entry.get_shape())
        flat = torch.empty(0, dtype=dtype)
        if count := shape.numel():
            flat = torch.frombuffer(content, dtype=dtype, count=count, offset=start)
        tensors[name] = flat.view(shape)
        start += flat.nbytes
    return tensors


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Return the SHA-256 of `text` and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        _digested(digest, name, tensor)
    return digest.hexdigest()


def _digested(digest: Any, name: str, tensor: Tensor) -> memoryview:
    """Add a tensor to `digest`, and return its bytes."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    content = flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")
    digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(content)
    return content


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the header's entries. Wider types come first, which keeps every tensor aligned."""
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        tensor, kind = tensors[name], str(tensors[name].dtype).removeprefix("torch.")
        spec = TensorSpec(dtype=kind, shape=tensor.shape, data_ptr=0, data_len=tensor.nbytes)
        offsets = [end, end + tensor.nbytes]
        end += tensor.nbytes
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets}
    return entries


def _parse_config(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        config = json.loads(metadata.get("config", ""))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise DamagedFileError(f"{path}: the file is damaged: its config is not a JSON object")
    return config
