"""Prompts as a network takes them: from text, or from a user's own embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from discreta.aquarius.encoders.text import TextEncoder
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.console import warn
from discreta.errors import DiscretaError

Text = str | Sequence[str]
Embedded = tuple[Tensor | None, Tensor | None]  # embeddings [B, tokens, width] and a mask


@dataclass(frozen=True)
class EncodedPrompts:
    """Index it with a slice or a list for some of the prompts."""

    wanted: Conditioning
    unwanted: Conditioning
    """Their negative prompts."""
    count: int
    has_negative: bool

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice | list[int]) -> "EncodedPrompts":
        wanted, unwanted = (_rows(side, rows) for side in (self.wanted, self.unwanted))
        return EncodedPrompts(
            wanted, unwanted, len(torch.arange(self.count)[rows]), self.has_negative
        )


def encode_prompts(
    encoder: TextEncoder, prompt: Text, negative_prompt: Text | None, warn_of_losses: bool = True
) -> EncodedPrompts:
    prompts = _texts(prompt)
    negative = negative_prompt or ""
    negatives = [negative] * len(prompts) if isinstance(negative, str) else _texts(negative)
    if len(negatives) != len(prompts):
        raise DiscretaError(f"{len(prompts)} prompts, but {len(negatives)} negative prompts")
    both = _encode(encoder, prompts + negatives, warn_of_losses)
    count = len(prompts)
    sides = _rows(both, slice(count)), _rows(both, slice(count, None))
    return EncodedPrompts(*sides, count, any(negatives))


def gather_prompts(
    encoder: TextEncoder,
    prompt: Text | EncodedPrompts | None,
    negative_prompt: Text | None,
    embedded: Embedded,
    negative_embedded: Embedded,
) -> EncodedPrompts:
    """Return the prompts of a call, in which each side is given as text or as embeddings."""
    sides = {
        "prompt": (prompt, *embedded),
        "negative_prompt": (negative_prompt, *negative_embedded),
    }
    for name, (text, embeddings, mask) in sides.items():
        if text is not None and embeddings is not None:
            raise DiscretaError(f"give {name} or {name}_embeds, and not both")
        if mask is not None and not isinstance(embeddings, Tensor):
            raise DiscretaError(f"{name}_attention_mask goes with a tensor of {name}_embeds")
    given = prompt if embedded[0] is None else embedded[0]
    if given is None:
        raise DiscretaError("give a prompt, or prompt_embeds")
    if isinstance(given, EncodedPrompts):
        if negative_prompt or negative_embedded[0] is not None:
            raise DiscretaError("for encoded prompts, give the negative one to encode_prompt")
        return given
    if embedded[0] is None and negative_embedded[0] is None:
        return encode_prompts(encoder, given, negative_prompt)  # type: ignore[arg-type]
    if not encoder.takes_text:
        raise DiscretaError("this model is unconditional, and takes no embeddings")
    wanted, unwanted = (_side(encoder, name, *side) for name, side in sides.items())
    assert wanted.context is not None and unwanted.context is not None
    count, tokens, _ = wanted.context.shape
    negatives, negative_tokens, _ = unwanted.context.shape
    if negatives not in (1, count):
        raise DiscretaError(f"{count} prompts, but {negatives} negative prompts")
    if tokens != negative_tokens and not encoder.settings.mask:
        raise DiscretaError(
            f"this model attends to every position, so the prompt's {tokens} tokens and the "
            f"negative prompt's {negative_tokens} must be as many"
        )
    has_negative = bool(negative_prompt) or negative_embedded[0] is not None
    return EncodedPrompts(wanted, unwanted.repeat(count // negatives), count, has_negative)


def _side(
    encoder: TextEncoder, name: str, text: object, embeddings: object, mask: Tensor | None
) -> Conditioning:
    if embeddings is None:
        return _encode(encoder, _texts("" if text is None else text), True)
    shape = list(embeddings.shape) if isinstance(embeddings, Tensor) else []
    if not isinstance(embeddings, Tensor) or shape[2:] != [encoder.width] or 0 in shape:
        raise DiscretaError(
            f"{name}_embeds must be a tensor [prompts, tokens, {encoder.width}], and is "
            f"{shape or type(embeddings).__name__}"
        )
    if mask is None:
        if encoder.settings.mask and shape[1] == encoder.length:
            warn(f"this model never saw padding; if there is any, give {name}_attention_mask")
        mask = embeddings.new_ones(shape[:2])
    elif not isinstance(mask, Tensor) or list(mask.shape) != shape[:2] or not mask.any(1).all():
        raise DiscretaError(
            f"{name}_attention_mask must be a tensor {shape[:2]}, with a token in each row"
        )
    elif not encoder.settings.mask and not mask.all():
        warn(f"{name}_attention_mask has no effect: this model attends to every position")
    shown = mask.to(encoder.device, torch.bool) if encoder.settings.mask else None
    return Conditioning(embeddings.to(encoder.device, torch.float32), shown)


def _texts(text: object) -> list[str]:
    texts = [text] if isinstance(text, str) else list(text) if hasattr(text, "__iter__") else []
    if not texts or not all(isinstance(item, str) for item in texts):
        raise DiscretaError("a prompt is a string, or a list of strings that is not empty")
    return texts


def _encode(encoder: TextEncoder, texts: list[str], warn_of_losses: bool) -> Conditioning:
    texts = [" ".join(text.split()) for text in texts]
    place = {text: i for i, text in enumerate(dict.fromkeys(texts))}
    if warn_of_losses:
        encoder.warn_of_losses([text for text in place if text])
    return _rows(encoder.conditioning(list(place)), [place[text] for text in texts])


def _rows(text: Conditioning, rows: slice | list[int]) -> Conditioning:
    return text.map(lambda part: part[rows])
