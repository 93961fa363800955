"""Self-contained HTML reports. Every piece of text is escaped, and every picture embedded."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from discreta.files import replacing, write_text

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{{ title }}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { margin: 2rem 0 .25rem; border-bottom: 1px solid #d8dee4 }
p { color: #57606a; margin: .25rem 0 .75rem }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .9rem; text-align: right; border-bottom: 1px solid #eaeef2 }
th:first-child, td:first-child { text-align: left; white-space: pre-wrap }
</style></head><body>
<h1>{{ title }}</h1>
{% for part in parts %}<h2>{{ part.heading }}</h2><p>{{ part.text }}</p>
{% if part.table %}<table><tr>{% for cell in part.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>{% endif %}
{% if part.png %}<img alt="{{ part.heading }}" src="data:image/png;base64,{{ encode(part.png) }}">
{% endif %}{% endfor %}</body></html>
"""


@dataclass(frozen=True)
class Part:
    heading: str
    text: str = ""
    table: Sequence[Sequence[object]] = ()
    """Rows, of which the first is the header."""
    png: bytes = b""


def write_report(path: Path, title: str, parts: Sequence[Part]) -> None:
    page = jinja2.Environment(autoescape=True).from_string(_PAGE)
    write_text(
        path, page.render(title=title, parts=parts, encode=lambda b: base64.b64encode(b).decode())
    )


@contextmanager
def plotting() -> Iterator[None]:
    """Set the look of our plots, in which a `$` in a user's text is no formula."""
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "font.size": 9,
            "legend.frameon": False,
            "figure.constrained_layout.use": True,
            "figure.constrained_layout.h_pad": 0.08,
        }
    ):
        yield


def to_png(figure: Figure) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=110)
    return out.getvalue()


def write_png(path: Path, png: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(png)
