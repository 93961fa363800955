"""The weights of one part of a pipeline, as diffusers, transformers or MLX saved them."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from discreta.errors import DiscretaError, first_line
from discreta.files import read_json
from discreta.tensor_file import open_tensors

Rows = slice | Tensor
_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_VARIANTS = (None, "bf16", "fp16")
_MOST_MAPPED = 2**27  # bytes
_MLX_BITS = (1, 2, 4, 8)
_MLX_GROUP_SIZE = 128


class Weights(Mapping[str, Tensor]):
    """Tensors are memory-mapped, and few at a time. Do not change one in place.

    A layer that MLX has quantized appears as its dense `weight`.
    """

    def __init__(self, files: Sequence[Path], index: Path | None, variant: str | None) -> None:
        self.files = list(files)
        self.index = index
        self.variant = variant
        self._unpickled = cache(_unpickled)  # which is too slow to do for each tensor
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0

    @classmethod
    def find(cls, folder: Path, fetch: Callable[[list[str]], object] = list) -> Self | None:
        """Return one set of a folder's weights, and the plain one before any variant.

        `fetch` is told the names of files that should be in the folder, if they exist.
        """
        for suffix, variant in product(("safetensors", "bin"), _VARIANTS):
            tag = f".{variant}" if variant else ""
            for index in (folder / f"{stem}.{suffix}.index{tag}.json" for stem in _STEMS):
                if index.is_file():
                    fetch(shards := _shards(index))
                    return cls([folder / name for name in shards], index, variant)
            fetch(names := [f"{stem}{tag}.{suffix}" for stem in _STEMS])
            if found := [folder / name for name in names if (folder / name).is_file()]:
                return cls(found[:1], None, variant)
        return None

    def plain_names(self) -> dict[Path, str]:
        """Return each file's name as no variant. Shards keep theirs, which the index lists."""
        first = self.index or self.files[0]
        names = {file: file.name for file in self.files}
        return names | {first: first.name.replace(f".{self.variant}.", ".")}

    def rename(self, edit: Callable[[dict[str, tuple[Path, str]]], object]) -> None:
        """Let `edit` change the keys in place, as it would those of a state dict."""
        edit(self._places)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._places if not self._is_mlx_s(key, "scales", "biases"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __getitem__(self, key: str) -> Tensor:
        return self.rows(key, slice(None)) if self._is_mlx_s(key, "weight") else self._stored(key)

    def rows(self, key: str, rows: Rows) -> Tensor:
        """Return some rows of a tensor, and read no others."""
        if not self._is_mlx_s(key, "weight"):
            return self._stored(key)[rows]
        layer = key.removesuffix(".weight")
        words, scales, biases = (
            self._stored(f"{layer}.{kind}")[rows] for kind in ("weight", "scales", "biases")
        )
        bits = 32 * words.shape[-1] / max(1, scales.shape[-1] * self._mlx_group_size)
        if bits not in _MLX_BITS or words.element_size() != 4 or scales.shape != biases.shape:
            raise DiscretaError(
                f"{self._places[key][0]}: {layer} is not in MLX's affine format of 1, 2, 4 or 8 "
                f"bits, in groups of {self._mlx_group_size}"
            )
        return _from_mlx(words, scales, biases, int(bits))

    def outline(self, key: str) -> Tensor:
        """Return a tensor's shape and type, on the meta device."""
        stored = self._stored(key)
        if not self._is_mlx_s(key, "weight"):
            return stored.to("meta")
        return torch.empty(len(stored), *self.rows(key, slice(1)).shape[1:], device="meta")

    @property
    def is_mlx(self) -> bool:
        return len(self) < len(self._places)

    def _is_mlx_s(self, key: str, *kinds: str) -> bool:
        layer, _, kind = key.rpartition(".")
        return kind in kinds and all(f"{layer}.{x}" in self._places for x in ("scales", "biases"))

    def _stored(self, key: str) -> Tensor:
        path, stored_key = self._places[key]
        if path.suffix == ".bin":
            return self._unpickled(path)[stored_key]
        file = self._mapped.get(path) or self._mapped.setdefault(path, safe_open(path, "pt"))
        tensor = file.get_tensor(stored_key)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED:  # what was read stays resident until it is unmapped
            self._mapped.clear()
            self._mapped_bytes = 0
        return tensor

    @cached_property
    def _places(self) -> dict[str, tuple[Path, str]]:
        return {key: (path, key) for path in self.files for key in self._keys(path)}

    def _keys(self, path: Path) -> list[str]:
        if path.suffix == ".bin":
            return list(self._unpickled(path))
        with open_tensors(path) as file:
            return file.keys()

    @cached_property
    def _mlx_group_size(self) -> int:
        folder = self.files[0].parent
        if (folder / "quantization_config.json").is_file():
            settings = read_json(folder / "quantization_config.json")
        else:
            config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
            settings = config.get("quantization") or config.get("quantization_config") or {}
        return settings.get("group_size", _MLX_GROUP_SIZE)


def _from_mlx(words: Tensor, scales: Tensor, biases: Tensor, bits: int) -> Tensor:
    """Return scale * code + bias. A word holds its first code in its lowest bits."""
    table = (torch.arange(256)[:, None] >> torch.arange(0, 8, bits)) % 2**bits
    codes = table.float().index_select(0, words.contiguous().view(torch.uint8).flatten().int())
    groups = codes.view(*scales.shape, -1)
    return groups.mul_(scales.float()[..., None]).add_(biases.float()[..., None]).flatten(-2)


def _shards(index: Path) -> list[str]:
    try:
        return sorted({Path(name).name for name in read_json(index)["weight_map"].values()})
    except (AttributeError, KeyError, TypeError) as error:
        raise DiscretaError(f"{index}: no index of shards, with a weight_map") from error


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # it raises errors of many families
        raise DiscretaError(f"{path}: not a file of weights: {first_line(error)}") from error
