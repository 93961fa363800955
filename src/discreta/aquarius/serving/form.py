"""The page's fields, and what each may hold."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, field_validator

from discreta.aquarius.config import MAX_SIDE
from discreta.aquarius.diffusion.process import Process
from discreta.aquarius.pipeline.requests import SEEDS
from discreta.errors import DiscretaError

MOST_CHARACTERS = 2000
MOST_PICTURES = 16
MOST_GUIDANCE = 100


def _text(title: str) -> Any:
    rule = f"text of up to {MOST_CHARACTERS:,} characters"
    return Field(max_length=MOST_CHARACTERS, title=title, description=rule)


def _whole(title: str, most: int) -> Any:
    return Field(ge=1, le=most, title=title, description=f"a whole number from 1 to {most:,}")


class Form(BaseModel):
    """A field's title and description are the words of its error message."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    prompt: str = _text("prompt")
    negative_prompt: str = _text("negative prompt")
    steps: int = _whole("number of steps", Process.length)
    guidance: float = Field(
        ge=1, le=MOST_GUIDANCE, title="guidance", description=f"a number from 1 to {MOST_GUIDANCE}"
    )
    seed: int | None = Field(
        ge=0, title="seed", description=f"empty or a whole number from 0 to {SEEDS - 1}"
    )
    width: int
    height: int
    count: int = _whole("number of pictures", MOST_PICTURES)

    @field_validator("prompt", "negative_prompt", mode="before")
    @classmethod
    def _untouched_is_empty(cls, text: object) -> object:
        return text or ""

    @field_validator("seed", mode="before")
    @classmethod
    def _blank_is_random(cls, seed: object) -> object:
        return (seed.strip() or None) if isinstance(seed, str) else seed

    @classmethod
    def read(cls, fields: Mapping[str, object]) -> "Form":
        """Return the form that a browser sent, or raise with the first field to change."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            mistake = error.errors()[0]
            field = cls.model_fields[str(mistake["loc"][0])]
            if mistake["type"] == "string_too_long":
                found = f"has {len(mistake['input']):,} characters"
            elif mistake["type"] == "string_unicode":
                found = "has bytes that are not UTF-8"
            else:
                found = "is empty" if mistake["input"] is None else f"is {mistake['input']!s:.30}"
            raise DiscretaError(
                f"the {field.title} must be {field.description}, and {found}"
            ) from None


def form_for(side: int, factor: int) -> type[Form]:
    """Return the form of a model whose longer side is `side`, in multiples of `factor`."""
    # Attention costs the square of the area, and a slip of the finger must not cost an hour.
    most = min(MAX_SIDE, max(128, 4 * side))
    rule = f"a whole number from {factor} to {most:,}, in multiples of {factor}"
    sides: dict[str, Any] = {
        name: (int, Field(ge=1, le=most, multiple_of=factor, title=name, description=rule))
        for name in ("width", "height")
    }
    return create_model("ModelForm", __base__=Form, **sides)
