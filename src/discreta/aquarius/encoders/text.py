"""The frozen text encoder: any transformers model, from captions to its last hidden state."""

import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from discreta.aquarius.config import MAX_TOKENS, TextSection
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.console import warn
from discreta.devices import frozen_dtype
from discreta.errors import DiscretaError, first_few, first_line

USUAL_TOKENS = 32
"""Prompts are padded to at least this, so that most calls have one shape."""
_TEXTS_AT_ONCE = 1024
_LONGEST_TOKEN = 100  # in characters. It bounds the work on a text of any length.
# A tokenizer keeps each call's settings, and loading a model borrows torch's global state.
_ONE_AT_A_TIME = threading.Lock()
_WORD = re.compile(r"\w+|[^\w\s]+")
_SURROGATE = re.compile("[\ud800-\udfff]")  # how Python keeps bytes that it cannot decode


class TextEncoder:
    """Its weights load when text first arrives, and again after `release`."""

    takes_text = True

    def __init__(self, source: Source, settings: TextSection, device: torch.device) -> None:
        self.source = source
        self.settings = settings
        self.device = device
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
        self._model: transformers.PreTrainedModel | None = None
        readable = self._readable_tokens()
        for key, tokens in (("max_tokens", settings.max_tokens), ("tokens", settings.tokens)):
            if tokens and tokens > readable:
                raise DiscretaError(
                    f"text.{key} is {tokens}, and the text encoder '{source.name}' reads at most "
                    f"{readable} tokens; lower it, or leave it out"
                )
        self.limit = settings.max_tokens or readable
        """The tokens of the longest text that is read whole."""

    @property
    def length(self) -> int:
        """One length to pad to, which holds every caption that the model trained on."""
        settings = self.settings
        if settings.max_tokens or settings.sees_padding:
            return settings.max_tokens or settings.tokens or self._usual_length
        return max(settings.tokens or 0, self._usual_length)

    @property
    def _usual_length(self) -> int:
        return min(USUAL_TOKENS, self.limit)

    def release(self) -> None:
        self._model = None

    def count(self, texts: Sequence[str]) -> list[int]:
        """Return the tokens of each text, or one more than the limit for any that is longer."""
        return [count for _, count, _ in self._survey(texts)]

    def check_captions(self, captions: Sequence[str]) -> int:
        """Return the tokens of the longest caption. Raise if it is too long, and not to be cut."""
        counts = self.warn_of_losses(captions)
        long = [text for text, count in zip(captions, counts, strict=True) if count > self.limit]
        if long and not self.settings.max_tokens:
            raise DiscretaError(
                f"the text encoder reads at most {self.limit} tokens, and {len(long):,} of the "
                f"{len(captions):,} captions have more, such as {long[0][:60]!r}…; shorten them, "
                f"or set text.max_tokens={self.limit} to cut them"
            )
        return max([1, *counts])

    def warn_of_losses(self, texts: Sequence[str]) -> list[int]:
        """Warn of texts that `max_tokens` cuts, and of unknown words. Return what `count` does."""
        counts = []
        cut = []
        words = dict[str, None]()
        for text, count, has_unknown in self._survey(texts):
            counts.append(count)
            if count > self.limit:
                cut.append(text)
            if has_unknown:
                words |= dict.fromkeys(_WORD.findall(self._start_of(text)))
        if cut and self.settings.max_tokens:
            which = (
                "the text is" if len(texts) == 1 else f"{len(cut):,} of {len(texts):,} texts are"
            )
            warn(f"{which} cut to {self.limit} tokens, by text.max_tokens: {cut[0][:60]!r}…")
        if unknown := [repr(word[:40]) for word, _, lacks in self._survey([*words]) if lacks]:
            warn(f"the text encoder does not know {first_few(unknown)}; such words all look alike")
        return counts

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], length: int | None = None) -> tuple[Tensor, Tensor]:
        """Return embeddings [B, tokens, width], and a mask [B, tokens] of the real ones.

        They are padded to `length`, or by default to the longest text or the usual length.
        """
        length = length or self._length_for(texts)
        model = self.model()
        tokens = self._tokenize(
            texts,
            padding="max_length",
            max_length=length,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.device)
        try:
            hidden, mask = self.embed(model, tokens["input_ids"], tokens["attention_mask"])
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise DiscretaError(
                f"'{self.source.name}' cannot encode {length} tokens: {first_line(error)}"
            ) from error
        return hidden, mask.bool()

    def conditioning(self, texts: Sequence[str]) -> Conditioning:
        """On a CPU each text is encoded alone, or its last bits would depend on the others.

        The native kernel's rounding would enlarge that difference.
        """
        is_masked = self.settings.mask
        length = None if is_masked else self._length_for(texts)
        batches = [[text] for text in texts] if self.device.type == "cpu" else [texts]
        encoded = (self(batch, length) for batch in batches)
        parts = [Conditioning(context, mask if is_masked else None) for context, mask in encoded]
        return Conditioning.cat(parts)

    def model(self) -> transformers.PreTrainedModel:
        with _ONE_AT_A_TIME:
            self._model = model = self._load() if self._model is None else self._model
        return model

    def embed(
        self, model: transformers.PreTrainedModel, ids: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        # To many tokenizers the empty caption is no token at all.
        mask = F.pad(mask[:, 1:], (1, 0), value=1)
        shown = mask if self.settings.encoder_mask else None
        hidden = model(input_ids=ids, attention_mask=shown).last_hidden_state.float()
        return F.layer_norm(hidden, hidden.shape[-1:]) if self.settings.normalize else hidden, mask

    def _readable_tokens(self) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not positions or positions < 0:  # its positions are relative
            return MAX_TOKENS
        stated = self.tokenizer.model_max_length
        # RoBERTa and its kin number their positions from 2, which only the tokenizer tells.
        return min(MAX_TOKENS, stated if stated == positions - 2 else positions)

    def _length_for(self, texts: Sequence[str]) -> int:
        if self.settings.max_tokens:
            return self.length
        counts = self.count(texts)
        if max(counts) > self.limit:
            raise DiscretaError(
                f"the prompt {texts[counts.index(max(counts))][:60]!r}… has more than the "
                f"{self.limit} tokens that the text encoder reads; shorten it"
            )
        return max(self.length if self.settings.sees_padding else self._usual_length, *counts)

    def _survey(self, texts: Sequence[str]) -> Iterator[tuple[str, int, bool]]:
        """Yield each text, the count of its tokens, and whether one of them is unknown."""
        # Some tokenizers have no unknown token of their own, and name the end of text as one.
        unknown = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[start : start + _TEXTS_AT_ONCE]
            rows = self._tokenize(batch, max_length=self.limit + 1)["input_ids"]
            for text, ids in zip(batch, rows, strict=True):
                count = len(ids) if self._start_of(text) == text else self.limit + 1
                yield text, count, not unknown.isdisjoint(ids)

    def _start_of(self, text: str) -> str:
        return text[: _LONGEST_TOKEN * (self.limit + 1)]

    def _tokenize(self, texts: Sequence[str], **options: object) -> transformers.BatchEncoding:
        texts = [self._start_of(text) for text in texts]
        if broken := [text for text in texts if _SURROGATE.search(text)]:
            raise DiscretaError(
                f"the text {broken[0][:60]!a} has bytes that are not UTF-8; "
                "set the terminal, or the file that it came from, to UTF-8"
            )
        with _ONE_AT_A_TIME:
            return self.tokenizer(texts, truncation=True, **options)

    def _load(self) -> transformers.PreTrainedModel:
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
    """For a model that takes no prompt. It knows the empty text alone."""

    takes_text = False

    def __init__(self, settings: TextSection, device: torch.device) -> None:
        self.source = Source("text encoder", "", "")
        self.settings = settings
        self.device = device
        self.width = 0
        self.limit = settings.max_tokens or 1

    def _survey(self, texts: Sequence[str]) -> Iterator[tuple[str, int, bool]]:
        return ((text, 1, False) for text in texts)

    def conditioning(self, texts: Sequence[str]) -> Conditioning:
        if any(texts):
            raise DiscretaError("this model is unconditional, and takes no prompt")
        return Conditioning()


def load_text(source: Source | None, settings: TextSection, device: torch.device) -> TextEncoder:
    return TextEncoder(source, settings, device) if source else NoText(settings, device)
