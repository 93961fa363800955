"""The page's pictures as HTML. They travel inside it, so that the server stores none."""

import base64
import time
from collections.abc import Callable, Iterator
from typing import Any

import jinja2

from discreta.aquarius.serving.records import file_name
from discreta.aquarius.serving.studio import Form, Studio
from discreta.errors import DiscretaError

_SHOWN_SIDE = 192
_GALLERY = jinja2.Environment(autoescape=True).from_string("""
{% if error %}<p class="notice error" role="alert">{{ error }}.</p>{% endif %}
{% for remark in remarks | unique %}<p class="notice remark">{{ remark }}</p>{% endfor %}
{% if pictures %}<div class="pictures">{% for seed, name, png in pictures %}
<figure><img src="data:image/png;base64,{{ png }}" alt="{{ prompt }}" width="{{ zoom * width }}"
{% if zoom > 1 %}class="enlarged"{% endif %}>
<figcaption>seed {{ seed }}
<a href="data:image/png;base64,{{ png }}" download="{{ name }}">Download</a></figcaption></figure>
{% endfor %}</div><p class="facts" role="status">{{ facts }}</p>
{% elif not error %}<p class="empty">Write a prompt or choose an example, and press Draw.</p>
{% endif %}""")
EMPTY = _GALLERY.render()


def galleries(studio: Studio, form: Form, report: Callable[[int, int], object]) -> Iterator[str]:
    """Yield the gallery anew with each picture. A mistake in the form becomes a message in it."""
    start, pictures = time.perf_counter(), []
    shown: dict[str, Any] = {}
    try:
        order = studio.accept(form)
        width, height = order.options["width"], order.options["height"]
        zoom = max(1, _SHOWN_SIDE // max(width, height))  # whole, so that pixels stay square
        shown = {"prompt": order.prompt, "remarks": order.remarks, "zoom": zoom, "width": width}
        for seed, png in zip(order.seeds, studio.draw(order, report), strict=True):
            pictures.append((seed, file_name(seed, order.prompt), base64.b64encode(png).decode()))
            seconds = time.perf_counter() - start
            facts = [
                f"{len(pictures)} of {len(order.seeds)} drawn in {seconds:.2f} s",
                f"{width} × {height} px" + (f", enlarged {zoom} times" if zoom > 1 else ""),
                f"{studio.pipeline.unet.backend} backend on {studio.pipeline.device}",
            ]
            shown |= {"pictures": pictures, "facts": " · ".join(facts)}
            yield _GALLERY.render(shown)
    except DiscretaError as error:
        yield _GALLERY.render(shown, error=str(error))
