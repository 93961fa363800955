"""The `seeded` text encoder: a small BERT with untrained weights, and the words of its data."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from torch import Tensor

from discreta.files import read_json

_SPECIAL = ["[PAD]", "[UNK]"]
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_WORD_TABLE = "embeddings.word_embeddings.weight"


def write_seeded_encoder(folder: Path, captions: Iterable[str], seed: int) -> None:
    """Write an encoder whose words are those of `captions`."""
    words = [*_SPECIAL, *sorted(_words(captions))]
    _write(folder, words, _drawn(len(words), seed))


def extend_seeded_encoder(earlier: Path, folder: Path, captions: Iterable[str], seed: int) -> bool:
    """Write the encoder in `earlier` with the words of `captions` added. Its own stay as they are.

    Return False, and write nothing, if it is not a seeded encoder or lacks none of the words.
    """
    known = _vocabulary(earlier)
    new = sorted(_words(captions).difference(known)) if known else []
    if not new:
        return False
    words = [*known, *new]
    weights = safetensors.torch.load_file(earlier / "model.safetensors")
    rows = _drawn(len(words), seed)[_WORD_TABLE][len(known) :]
    _write(folder, words, weights | {_WORD_TABLE: torch.cat([weights[_WORD_TABLE], rows])})
    return True


def _vocabulary(folder: Path) -> list[str]:
    """Return the words of a seeded encoder in order, and none for any other."""
    config = read_json(folder / "config.json")
    is_alike = config.get("model_type") == "bert" and _SIZES.items() <= config.items()
    if not is_alike or config.get("architectures") or not (folder / "tokenizer.json").is_file():
        return []
    model = read_json(folder / "tokenizer.json")["model"]
    return sorted(model["vocab"], key=model["vocab"].get) if model["type"] == "WordLevel" else []


def _tokenizer(words: list[str]) -> tokenizers.Tokenizer:
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def _words(captions: Iterable[str]) -> set[str]:
    split = _tokenizer(_SPECIAL).pre_tokenizer.pre_tokenize_str
    pieces = {piece for text in captions for piece in text.lower().split()}
    return {word for piece in pieces for word, _ in split(piece)}


def _config(words: int) -> transformers.BertConfig:
    return transformers.BertConfig(vocab_size=words, **_SIZES)


def _drawn(words: int, seed: int) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return transformers.BertModel(_config(words)).state_dict()


def _write(folder: Path, words: list[str], weights: Mapping[str, Tensor]) -> None:
    _config(len(words)).save_pretrained(folder)
    # Under torchrun, the model's own `save_pretrained` writes on the first rank alone.
    content = safetensors.torch.save(dict(weights), {"format": "pt"})
    (folder / "model.safetensors").write_bytes(content)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(words), pad_token="[PAD]", unk_token="[UNK]"
    ).save_pretrained(folder)
