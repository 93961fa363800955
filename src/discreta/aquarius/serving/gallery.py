"""The page's messages and pictures as HTML. They travel inside it, so the server stores none."""

import base64
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jinja2

from discreta.aquarius.serving.records import file_name
from discreta.aquarius.serving.studio import Order, Studio
from discreta.errors import DiscretaError

_SHOWN_SIDE = 192
_TEMPLATES = jinja2.Environment(autoescape=True)
_NOTICES = _TEMPLATES.from_string("""
{%- if error %}<p class="notice error" role="alert">{{ error }}.</p>{% endif %}
{%- if stopped %}<p class="notice stopped" role="status">{{ stopped }}</p>{% endif %}
{%- for remark in remarks | unique %}<p class="notice remark">{{ remark }}</p>{% endfor %}""")
_PICTURES = _TEMPLATES.from_string("""
<div class="pictures">{% for seed, name, png in pictures %}
<figure><img src="data:image/png;base64,{{ png }}" alt="{{ prompt }}" width="{{ zoom * width }}"
{% if zoom > 1 %}class="enlarged"{% endif %}>
<figcaption>seed {{ seed }}
<a href="data:image/png;base64,{{ png }}" download="{{ name }}">Download</a></figcaption></figure>
{% endfor %}</div><p class="facts" role="status">{{ facts | join(" · ") }}</p>""")
EMPTY = '<p class="empty">Write a prompt or choose an example, and press Draw.</p>'


class StopDrawing(Exception):
    """Raised by the function that reports progress, to end the drawing at that step."""


class Shown(NamedTuple):
    notices: str
    pictures: str | None = None
    """None leaves the pictures as they are, with their seeds, until there is a new one."""


def galleries(
    studio: Studio, fields: Mapping[str, object], report: Callable[[int, int], object]
) -> Iterator[Shown]:
    """Yield what to show: once the order is taken, with each picture, and after a mishap."""
    start = time.perf_counter()
    try:
        order = studio.accept(fields)
    except DiscretaError as error:
        yield Shown(_NOTICES.render(error=error))
        return
    yield Shown(_NOTICES.render(remarks=order.remarks))
    pngs: list[bytes] = []
    try:
        for png in studio.draw(order, report):
            pngs.append(png)
            pictures = _pictures(studio, order, pngs, time.perf_counter() - start)
            yield Shown(_NOTICES.render(remarks=order.remarks), pictures)
    except StopDrawing:
        when = f"after {len(pngs)} of {len(order.seeds)} pictures" if pngs else "before any picture"
        yield Shown(_NOTICES.render(remarks=order.remarks, stopped=f"Stopped {when}."))
    except DiscretaError as error:
        yield Shown(_NOTICES.render(remarks=order.remarks, error=error))


def _pictures(studio: Studio, order: Order, pngs: list[bytes], seconds: float) -> str:
    width, height = order.settings["width"], order.settings["height"]
    zoom = max(1, _SHOWN_SIDE // max(width, height))  # whole, so that pixels stay square
    pictures = [
        (seed, file_name(seed, order.prompt), base64.b64encode(png).decode())
        for seed, png in zip(order.seeds, pngs, strict=False)
    ]
    facts = [
        f"{len(pngs)} of {len(order.seeds)} drawn in {seconds:.2f} s",
        f"{width} × {height} px" + (f", enlarged {zoom} times" if zoom > 1 else ""),
        f"{studio.painter.denoiser.backend} backend on {studio.painter.denoiser.device}",
    ]
    return _PICTURES.render(
        pictures=pictures, prompt=order.prompt, zoom=zoom, width=width, facts=facts
    )
