"""Which files of a folder make up its model, and the form in which they may be handed on."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from discreta.errors import DiscretaError, first_line
from discreta.files import read_json

Content = Path | bytes
"""A file that goes as it is, or the bytes that go in its place."""

_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_TOKENIZERS = (  # the names under which transformers' tokenizers look for their files
    *("added_tokens.json", "bpe.codes", "byte_maps.json", "chat_template.jinja", "dict.txt"),
    *("emoji.json", "entity_vocab.json", "merges.txt", "normalizer.json", "prophetnet.tokenizer"),
    *("sentencepiece.bpe.model", "sentencepiece.model", "source.spm", "special_tokens_map.json"),
    *("spiece.model", "spm.model", "spm_char.model", "target.spm", "target_vocab.json"),
    *("tekken.json", "tiktoken.model", "tokenizer.json", "tokenizer.model", "vocab-src.json"),
    *("vocab-tgt.json", "vocab.json", "vocab.txt", "word_pronunciation.json", "word_shape.json"),
)
_WEIGHTS = {  # in the order in which the libraries look for them, each with its name as safetensors
    "model.safetensors": None,
    "diffusion_pytorch_model.safetensors": None,
    "pytorch_model.bin": "model.safetensors",
    "diffusion_pytorch_model.bin": "diffusion_pytorch_model.safetensors",
}
_PLACE_KEYS = ("name_or_path", "_file", "_path", "_dir")
_ABSOLUTE_PATH = re.compile(r"~?/[^/]+/")


def own_files(folder: Path) -> list[Path]:
    """Return the files that the model in `folder` is loaded from."""
    named = [folder / name for name in (*_CONFIGS, *_TOKENIZERS)]
    return [path for path in named if path.is_file()] + _weights(folder)[1]


def shareable_files(folder: Path) -> Iterator[tuple[str, Content]]:
    """Yield the model's own files by name, with no path in its configs and no pickle."""
    converted, weights = _weights(folder)
    for path in own_files(folder):
        if path.name in _CONFIGS:
            config = read_json(path)
            public = _without_places(config)
            yield path.name, path if public == config else json.dumps(public, indent=2).encode()
        elif not (converted and path in weights):
            yield path.name, path
    if converted:
        yield converted, _as_safetensors(path for path in weights if path.suffix != ".json")


def digest(files: Iterable[tuple[str, Content]]) -> str:
    whole = hashlib.sha256()
    for name, content in sorted(files, key=lambda file: file[0]):
        if isinstance(content, bytes):
            whole.update(name.encode() + hashlib.sha256(content).digest())
            continue
        with content.open("rb") as file:
            whole.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{whole.hexdigest()[:32]}"


def _weights(folder: Path) -> tuple[str | None, list[Path]]:
    """Return the name to convert the weights to, if they are pickles, and their files."""
    for name, converted in _WEIGHTS.items():
        if (folder / name).is_file():
            return converted, [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return converted, [index, *_shards(index)]
    return None, []


def _shards(index: Path) -> list[Path]:
    listed = read_json(index)
    names = listed.get("weight_map") if isinstance(listed, dict) else None
    if not isinstance(names, dict):
        raise DiscretaError(f"{index}: it has no weight_map, so it is no index of weights")
    shards = sorted({index.parent / str(name) for name in names.values()})
    return [shard for shard in shards if shard.parent == index.parent and shard.is_file()]


def _as_safetensors(pickles: Iterable[Path]) -> bytes:
    weights = {}
    for path in pickles:
        try:
            for key, tensor in torch.load(path, map_location="cpu", weights_only=True).items():
                weights[key] = tensor.clone(memory_format=torch.contiguous_format)  # unties them
        except Exception as error:  # unpickling raises errors of many families
            raise DiscretaError(f"{path}: cannot read its weights: {first_line(error)}") from error
    return safetensors.torch.save(weights, {"format": "pt"})


def _without_places(config: Any) -> Any:
    """The libraries note in a config where they once loaded it from, and never read that again."""
    if not isinstance(config, Mapping):
        return config
    return {
        key: _without_places(value)
        for key, value in config.items()
        if not (
            isinstance(value, str) and (key.endswith(_PLACE_KEYS) or _ABSOLUTE_PATH.match(value))
        )
    }
