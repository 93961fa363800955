"""The container of every checkpoint and model: safetensors with a version and a checksum."""

import hashlib
import json
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from discreta.errors import DamagedFileError, DiscretaError
from discreta.files import existing, replacing
from discreta.versions import Format


class TensorFormat(Format):
    """A kind of file. Its `config` is a JSON object, kept in the safetensors metadata."""

    def write(
        self,
        path: Path,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        reserved: bool = False,
    ) -> None:
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        text = json.dumps(config)
        metadata = {
            "format": self.name,
            "format_version": str(self.version),
            "config": text,
            "checksum": checksum(stored, text),
        }
        with replacing(path, reserved) as scratch:
            try:
                save_file(stored, scratch, metadata)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            # safetensors makes the file private, whatever the umask; the folder obeys it.
            scratch.chmod(stat.S_IMODE(scratch.parent.stat().st_mode) & 0o666)

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors, which are memory-mapped, and the config. Both are verified."""
        with open_tensors(path) as file:
            metadata = self._metadata(path, file)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if checksum(tensors, metadata.get("config", "")) != metadata.get("checksum"):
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
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, RuntimeError) as error:
        raise DamagedFileError(f"{path}: truncated, damaged or not safetensors: {error}") from error
    except OSError as error:
        raise DiscretaError(f"{path}: cannot read: {error}") from error


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Return the SHA-256 of `text` and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _parse_config(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        config = json.loads(metadata.get("config", ""))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise DamagedFileError(f"{path}: the file is damaged: its config is not a JSON object")
    return config
