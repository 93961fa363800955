"""What the web page does, apart from how it looks: take an order, and draw its pictures."""

import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from discreta.aquarius.pipeline.prompts import EncodedPrompts
from discreta.aquarius.pipeline.requests import seed_range, warn_of_new_size
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.serving.form import form_for
from discreta.aquarius.serving.records import recorded_png
from discreta.console import collecting_warnings
from discreta.errors import DiscretaError

_RANDOM_SEEDS = 10**6  # short enough to note down


@dataclass(frozen=True)
class Order:
    """A form that has passed its checks."""

    prompt: str
    encoded: EncodedPrompts
    seeds: range
    negative_prompt: str
    options: dict[str, Any]
    remarks: list[str]
    """The pipeline's warnings, such as that a word is unknown. Drawing may add to them."""


class Studio:
    """One pipeline, for any number of visitors. It keeps nothing of theirs."""

    def __init__(self, pipeline: AquariusPipeline) -> None:
        self.pipeline = pipeline
        self.closed = threading.Event()
        settings = pipeline.settings
        self._form = form_for(max(settings.height, settings.width), pipeline.codec.factor)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.encode_prompt("")  # an encoder that cannot load then fails before any visit

    @property
    def first_form(self) -> dict[str, Any]:
        own = self.pipeline.settings
        return {
            "prompt": "",
            "negative_prompt": "",
            "steps": own.sampling.steps,
            "guidance": max(1, own.sampling.guidance_scale),
            "seed": "",
            "width": own.width,
            "height": own.height,
            "count": 4,
        }

    def accept(self, fields: Mapping[str, object]) -> Order:
        """Return the order of a form's fields, or raise with what to change in them."""
        form = self._form.read(fields)
        if not form.prompt and self.pipeline.text_encoder.takes_text:
            raise DiscretaError("the prompt is empty; describe the picture that you want")
        if form.negative_prompt and form.guidance == 1:
            raise DiscretaError("a negative prompt needs a guidance above 1; raise the guidance")
        first_seed = secrets.randbelow(_RANDOM_SEEDS) if form.seed is None else form.seed
        seeds = seed_range(first_seed, form.count)
        options = {
            "num_inference_steps": form.steps,
            "guidance_scale": form.guidance,
            "width": form.width,
            "height": form.height,
        }
        remarks: list[str] = []
        with collecting_warnings(remarks):
            encoded = self.pipeline.encode_prompt(form.prompt, form.negative_prompt)
            warn_of_new_size(self.pipeline, form.height, form.width)
        return Order(form.prompt, encoded, seeds, form.negative_prompt, options, remarks)

    def draw(self, order: Order, report: Callable[[int, int], object]) -> Iterator[bytes]:
        """Yield a PNG for each seed. Each is drawn alone, so that no pixel depends on their number.

        `report(steps done, steps in all)` is called before each picture and after each step. It
        may raise, to end the work there.
        """
        done = 0
        total = len(order.seeds) * order.options["num_inference_steps"]

        def after_step(*_: Any) -> None:
            nonlocal done
            if self.closed.is_set():
                raise DiscretaError("the server has stopped")
            done += 1
            report(done, total)

        settings = {"negative_prompt": order.negative_prompt, **order.options}
        for seed in order.seeds:
            report(done, total)
            with collecting_warnings(order.remarks):
                (image,) = self.pipeline(
                    order.encoded,
                    generator=torch.Generator().manual_seed(seed),
                    callback_on_step_end=after_step,
                    **order.options,
                ).images
            yield recorded_png(image, self.pipeline, order.prompt, seed, **settings)
