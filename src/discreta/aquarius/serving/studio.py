"""What the web page does, apart from how it looks: check a form, and draw its pictures."""

import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from discreta.aquarius.config import MAX_SIDE
from discreta.aquarius.diffusion.process import TRAIN_STEPS
from discreta.aquarius.pipeline import AquariusPipeline, EncodedPrompts
from discreta.aquarius.serving.records import recorded_png
from discreta.console import collecting_warnings
from discreta.errors import DiscretaError

MOST_CHARACTERS, MOST_PICTURES, MOST_GUIDANCE, MOST_SEED = 2000, 16, 100, 2**63 - 1


@dataclass(frozen=True)
class Form:
    """The fields as a browser sends them, in which a number may be a fraction, or missing."""

    prompt: Any
    negative_prompt: Any
    steps: Any
    guidance: Any
    seed: Any
    """Text, as a browser's numbers have too few digits."""
    width: Any
    height: Any
    count: Any


@dataclass(frozen=True)
class Order:
    """A form that has passed its checks."""

    prompt: str
    encoded: EncodedPrompts
    seeds: range
    negative_prompt: str
    options: dict[str, Any]
    remarks: list[str]
    """The pipeline's warnings, such as that a prompt is cut. Drawing may add to them."""


class Studio:
    """One pipeline, for any number of visitors. It keeps nothing of theirs."""

    def __init__(self, pipeline: AquariusPipeline) -> None:
        self.pipeline, settings = pipeline, pipeline.settings
        # Attention costs the square of the area, and a slip of the finger must not cost an hour.
        self.most_side = min(MAX_SIDE, max(128, 4 * max(settings.height, settings.width)))
        self.closed = threading.Event()
        pipeline.set_progress_bar_config(disable=True)
        pipeline.encode_prompt("")  # an encoder that cannot load then fails before any visit

    @property
    def first_form(self) -> Form:
        own = self.pipeline.settings
        steps, guidance = own.sampling.steps, max(1, own.sampling.guidance_scale)
        return Form("", "", steps, guidance, "", own.width, own.height, 4)

    def accept(self, form: Form) -> Order:
        """Return the form's order, or raise with what to change in it."""
        prompt, negative = (
            _text("prompt", form.prompt),
            _text("negative prompt", form.negative_prompt),
        )
        if not prompt and self.pipeline.text_encoder.width:
            raise DiscretaError("the prompt is empty; describe the picture that you want")
        options = {
            "num_inference_steps": _whole("number of steps", form.steps, 1, TRAIN_STEPS),
            "guidance_scale": _number("guidance", form.guidance, 1, MOST_GUIDANCE),
            "width": (width := _whole("width", form.width, 1, self.most_side)),
            "height": (height := _whole("height", form.height, 1, self.most_side)),
        }
        if width % (factor := self.pipeline.codec.factor) or height % factor:
            raise DiscretaError(
                f"the width and the height must be multiples of {factor}, "
                f"and are {width} and {height}"
            )
        if negative and options["guidance_scale"] == 1:
            raise DiscretaError("a negative prompt needs a guidance above 1; raise the guidance")
        count = _whole("number of pictures", form.count, 1, MOST_PICTURES)
        seed = _seed(_text("seed", form.seed))
        remarks: list[str] = []
        with collecting_warnings(remarks):
            encoded = self.pipeline.encode_prompt(prompt, negative)
        return Order(prompt, encoded, range(seed, seed + count), negative, options, remarks)

    def draw(self, order: Order, report: Callable[[int, int], object]) -> Iterator[bytes]:
        """Yield a PNG for each seed, and call `report(steps done, steps in all)` after each step.

        Each is drawn alone, so that no pixel depends on how many were asked for.
        """
        done, total = 0, len(order.seeds) * order.options["num_inference_steps"]

        def after_step(*_: Any) -> None:
            nonlocal done
            if self.closed.is_set():
                raise DiscretaError("the server has stopped")
            report(done := done + 1, total)

        settings = {"negative_prompt": order.negative_prompt, **order.options}
        for seed in order.seeds:
            generator = torch.Generator().manual_seed(seed)
            with collecting_warnings(order.remarks):
                (image,) = self.pipeline(
                    order.encoded,
                    generator=generator,
                    callback_on_step_end=after_step,
                    **order.options,
                ).images
            yield recorded_png(image, self.pipeline, order.prompt, seed, **settings)


def _text(name: str, value: str | None) -> str:
    if len(text := value or "") > MOST_CHARACTERS:
        raise DiscretaError(
            f"the {name} has {len(text):,} characters; shorten it to {MOST_CHARACTERS:,} or fewer"
        )
    return text.strip()


def _seed(text: str) -> int:
    if text and not (text.isdecimal() and int(text) <= MOST_SEED):
        raise DiscretaError(
            f"the seed must be empty or a whole number from 0 to 2^63 - 1, and is {text[:30]}"
        )
    return int(text) if text else secrets.randbelow(10**6)


def _number(name: str, value: Any, low: int, high: int, kind: str = "number") -> float:
    is_number = isinstance(value, int | float) and low <= value <= high
    if not is_number or (kind == "whole number" and value % 1):
        found = "empty" if value is None else value
        raise DiscretaError(f"the {name} must be a {kind} from {low} to {high:,}, and is {found}")
    return float(value)


def _whole(name: str, value: Any, low: int, high: int) -> int:
    return int(_number(name, value, low, high, "whole number"))
