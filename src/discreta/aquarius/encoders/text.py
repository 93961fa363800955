"""The frozen text encoder: any transformers model, from captions to its last hidden state."""

import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from discreta.aquarius.config import TextSection
from discreta.aquarius.encoders.sources import Source
from discreta.console import warn
from discreta.devices import frozen_dtype
from discreta.errors import DiscretaError, first_line

# A tokenizer keeps each call's settings, and loading a model borrows torch's global state.
_ONE_AT_A_TIME = threading.Lock()
_SURROGATE = re.compile("[\ud800-\udfff]")  # how Python keeps bytes that it cannot decode


class TextEncoder:
    """Its weights load when text first arrives, and again after `release`."""

    def __init__(self, source: Source, settings: TextSection, device: torch.device) -> None:
        self.source, self.settings, self.device = source, settings, device
        self.config = source.load(transformers.AutoConfig)
        self.width: int = self.config.get_text_config().hidden_size
        self.tokenizer = source.load(transformers.AutoTokenizer)
        # Without a tokenizer's files, transformers makes one that knows no word.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1 and not (
            Path(source.name, "tokenizer.json").exists()
        ):
            raise DiscretaError(
                f"{source.name}: this text encoder has no tokenizer; "
                "copy the tokenizer's files into the folder, or give the model's hub name"
            )
        self.tokenizer.padding_side = self.tokenizer.truncation_side = "right"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self._model: Any = None

    def release(self) -> None:
        self._model = None

    def warn_of_losses(self, texts: Sequence[str]) -> None:
        """Give one warning if some texts will not reach the model whole."""
        limit, cut, unknown = self.settings.max_tokens, [], []
        # Some tokenizers have no unknown token of their own, and name the end of text as one.
        unk = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}
        for start in range(0, len(texts), 4096):
            batch = list(texts[start : start + 4096])
            tokens = self._tokenize(batch, max_length=limit + 1)["input_ids"]
            cut += [text for text, ids in zip(batch, tokens, strict=True) if len(ids) > limit]
            unknown += [text for text, ids in zip(batch, tokens, strict=True) if unk & set(ids)]
        if unknown and not cut:
            warn(f"{len(unknown):,} texts have words that the encoder lacks: {unknown[0][:60]!r}")
        if cut:
            warn(
                f"{len(cut):,} of {len(texts):,} texts are cut to {limit} tokens: {cut[0][:60]!r}…"
            )

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return embeddings [B, max_tokens, width], and a mask [B, max_tokens] of the real ones."""
        model = self.model()
        tokens = self._tokenize(
            texts,
            padding="max_length",
            max_length=self.settings.max_tokens,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.device)
        try:
            hidden, mask = self.embed(model, tokens["input_ids"], tokens["attention_mask"])
        except (IndexError, ValueError, TypeError) as error:
            raise DiscretaError(
                f"'{self.source.name}' cannot encode {self.settings.max_tokens} tokens: "
                f"{first_line(error)}"
            ) from error
        return hidden, mask.bool()

    def model(self) -> Any:
        with _ONE_AT_A_TIME:
            self._model = model = self._load() if self._model is None else self._model
        return model

    def embed(self, model: Any, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        # To many tokenizers the empty caption is no token at all.
        mask = F.pad(mask[:, 1:], (1, 0), value=1)
        shown = mask if self.settings.encoder_mask else None
        hidden = model(input_ids=ids, attention_mask=shown).last_hidden_state.float()
        return F.layer_norm(hidden, hidden.shape[-1:]) if self.settings.normalize else hidden, mask

    def _tokenize(self, texts: Sequence[str], **options: Any) -> Any:
        if broken := [text for text in texts if _SURROGATE.search(text)]:
            raise DiscretaError(
                f"the text {broken[0][:60]!a} has bytes that are not UTF-8; "
                "set the terminal, or the file that it came from, to UTF-8"
            )
        with _ONE_AT_A_TIME:
            return self.tokenizer(list(texts), truncation=True, **options)

    def _load(self) -> Any:
        kind = type(self.config)
        if kind in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            loader = transformers.AutoModelForTextEncoding
        elif self.config.sub_configs and kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForCausalLM  # Qwen3.5's text, without its vision
        else:
            loader = transformers.AutoModel
        unused = ("pooler", "lm_head")
        model = self.source.load_weights(loader, unused, dtype=frozen_dtype(self.device))
        if loader is transformers.AutoModelForCausalLM:
            model = model.base_model
        elif self.config.is_encoder_decoder:
            model = model.get_encoder()
        model = getattr(model, "text_model", model)  # CLIP's text tower
        model.config.use_cache = False
        return model.to(self.device)


class NoText(TextEncoder):
    """For a model that takes no prompt. It knows the empty text alone, as a token of no width."""

    def __init__(self, settings: TextSection, device: torch.device) -> None:
        self.source, self.settings, self.device = Source("text encoder", "", ""), settings, device
        self.width = 0

    def warn_of_losses(self, texts: Sequence[str]) -> None:
        pass

    def __call__(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        if any(texts):
            raise DiscretaError("this model is unconditional, and takes no prompt")
        mask = torch.ones(len(texts), self.settings.max_tokens, dtype=torch.bool).to(self.device)
        return torch.zeros(*mask.shape, 0, device=self.device), mask


def load_text(source: Source | None, settings: TextSection, device: torch.device) -> TextEncoder:
    return TextEncoder(source, settings, device) if source else NoText(settings, device)


def write_seeded_encoder(folder: Path, captions: Iterable[str], seed: int) -> None:
    """Write a small BERT with seeded, untrained weights, whose words are those of `captions`."""
    splitter = tokenizers.pre_tokenizers.Whitespace()
    words = {word for text in captions for word, _ in splitter.pre_tokenize_str(text.lower())}
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", *sorted(words)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.Lowercase(), splitter
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        weights = transformers.BertModel(config).state_dict()
    config.save_pretrained(folder)
    # Under torchrun, the model's own `save_pretrained` writes on the first rank alone.
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]"
    ).save_pretrained(folder)
