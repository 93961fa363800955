"""What the web page does, apart from how it looks: take an order, and draw its pictures."""

import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from discreta.aquarius.pipeline.requests import seed_range
from discreta.aquarius.serving.form import form_for
from discreta.aquarius.serving.painters import Painter
from discreta.aquarius.serving.records import recorded_png
from discreta.console import collecting_warnings
from discreta.errors import DiscretaError

_RANDOM_SEEDS = 10**6  # short enough to note down
_USUAL_SIDE = 512


@dataclass(frozen=True)
class Order:
    """A form that has passed its checks."""

    prompt: str
    encoded: Any
    seeds: range
    settings: dict[str, Any]
    remarks: list[str]
    """The pipeline's warnings, such as that a word is unknown. Drawing may add to them."""


class Studio:
    """One pipeline, for any number of visitors."""

    def __init__(self, painter: Painter) -> None:
        self.painter = painter
        self.closed = threading.Event()
        first = self.first_form
        self._form = form_for(max(first["height"], first["width"]), painter.factor)
        painter.prepare()

    @property
    def first_form(self) -> dict[str, Any]:
        own = self.painter.defaults
        return {
            "prompt": "",
            "negative_prompt": "",
            "steps": own["num_inference_steps"],
            "guidance": max(1, own["guidance_scale"] or 1),
            "seed": "",
            "width": own["width"] or _USUAL_SIDE,
            "height": own["height"] or _USUAL_SIDE,
            "count": self.painter.batch_size,
        }

    def accept(self, fields: Mapping[str, object]) -> Order:
        """Return the order of a form's fields, or raise with what to change in them."""
        form = self._form.read(fields)
        if not form.prompt and self.painter.takes_text:
            raise DiscretaError("the prompt is empty; describe the picture that you want")
        if form.negative_prompt and form.guidance == 1:
            raise DiscretaError("a negative prompt needs a guidance above 1; raise the guidance")
        first_seed = secrets.randbelow(_RANDOM_SEEDS) if form.seed is None else form.seed
        seeds = seed_range(first_seed, form.count)
        settings = {
            "negative_prompt": form.negative_prompt,
            "num_inference_steps": form.steps,
            "guidance_scale": form.guidance,
            "width": form.width,
            "height": form.height,
        }
        remarks: list[str] = []
        with collecting_warnings(remarks):
            self.painter.check_texts([text for text in (form.prompt, form.negative_prompt) if text])
            self.painter.check(settings)
            encoded = self.painter.encode([form.prompt], form.negative_prompt)
        return Order(form.prompt, encoded, seeds, settings, remarks)

    def draw(self, order: Order, report: Callable[[int, int], object]) -> Iterator[bytes]:
        """Yield a PNG for each seed. Each is drawn alone, so that no pixel depends on their number.

        `report(steps done, steps in all)` is called before each picture and after each step. It
        may raise, to end the work there.
        """
        done = 0
        total = len(order.seeds) * order.settings["num_inference_steps"]

        def after_step() -> None:
            nonlocal done
            if self.closed.is_set():
                raise DiscretaError("the server has stopped")
            done += 1
            report(done, total)

        for seed in order.seeds:
            report(done, total)
            with collecting_warnings(order.remarks):
                (image,) = self.painter.draw(order.encoded, [0], [seed], order.settings, after_step)
            yield recorded_png(image, self.painter, order.prompt, seed, order.settings)
