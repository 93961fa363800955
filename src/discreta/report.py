"""Self-contained HTML reports. Every piece of text is escaped, and every picture embedded."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from discreta.console import warn
from discreta.files import PathLike, replacing, write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{{ title }}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: .25rem; line-height: 1.2 }
h2 { margin: 2rem 0 .25rem; border-bottom: 1px solid #d8dee4 }
p { color: #57606a; margin: .25rem 0 .75rem }
img { max-width: 100% }
figure { display: inline-block; vertical-align: top; margin: 0 1rem .75rem 0; font-size: 13px;
         max-width: calc(100% - 1rem) }
figcaption { width: 0; min-width: 100%; white-space: pre-line }
dt { display: flex; justify-content: space-between; gap: 1rem; font-weight: 600 }
dt b { text-align: right; overflow-wrap: normal }
dd { color: #57606a; margin: 0 0 .6rem }
dl { max-width: 42rem }
.table { overflow-x: auto; overflow-wrap: normal }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .9rem; text-align: right; border-bottom: 1px solid #eaeef2 }
th:first-child, td:first-child { text-align: left; white-space: pre-wrap;
                                 overflow-wrap: anywhere; min-width: 4.5rem }
@media (max-width: 40rem) {
  body { margin: 1rem auto }
  table { font-size: 13px }
  th, td { padding: .2rem .3rem }
}
</style></head><body>
<h1>{{ title }}</h1>
<p id="about">{% if run %}Run: <b>{{ run }}</b> · {% endif %}
{%- if data %}Data: <b>{{ data }}</b> · {% endif %}Written: {{ date }}</p>
{% for part in parts %}<h2>{{ part.heading }}</h2><p>{{ part.text }}</p>
{% if part.results %}<dl>{% for result in part.results %}
<dt>{{ result.name }} <b>{{ result.value }}</b></dt><dd>{{ result.meaning }}</dd>
{% endfor %}</dl>{% endif %}
{% if part.table %}<div class="table"><table>
<tr>{% for cell in part.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% if part.png %}<img alt="{{ part.heading }}" src="data:image/png;base64,{{ encode(part.png) }}">
{% endif %}{% for caption, png in part.figures %}<figure>
<img alt="" src="data:image/png;base64,{{ encode(png) }}"><figcaption>{{ caption }}</figcaption>
</figure>{% endfor %}{{ part.markup | safe }}{% endfor %}</body></html>
"""
_COMMON_NAMES = ("model", "train", "val", "valid", "validation", "test", "images", "data")
# For the scripts that matplotlib's own font lacks, on Linux, macOS and Windows.
_FURTHER_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Arial Unicode MS", "Hiragino Sans", "Microsoft YaHei", "Malgun Gothic"),
)


@dataclass(frozen=True)
class Result:
    """A figure, with the sentences that a reader needs to judge it."""

    name: str
    value: str
    meaning: str


@dataclass(frozen=True)
class Part:
    heading: str
    text: str = ""
    table: Sequence[Sequence[object]] = ()
    """Rows, of which the first is the header."""
    png: bytes = b""
    figures: Sequence[tuple[str, bytes]] = ()
    """Small PNGs after their captions, which stand side by side."""
    results: Sequence[Result] = ()
    markup: str = ""
    """HTML that its maker has escaped, such as controls with their script."""


def write_report(
    path: Path, title: str, parts: Sequence[Part], run: str = "", data: str = ""
) -> None:
    """Write a page that says which `run` and `data` it is of, and when it was written."""
    template = jinja2.Environment(autoescape=True).from_string(_PAGE)
    page = template.render(
        title=title,
        parts=parts,
        run=run,
        data=data,
        date=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        encode=lambda png: base64.b64encode(png).decode(),
    )
    write_text(path, page)


def public_name(path: PathLike) -> str:
    """Return a run's or a data set's name without the owner's folders, since reports are shared.

    A name that every run or data set has, such as `model` or `test`, comes after its parent's.
    """
    place = Path(path).expanduser().resolve()
    is_common = place.stem.lower() in _COMMON_NAMES and place.parent != Path.home()
    return str(Path(place.parent.name, place.name)) if is_common else place.name


@contextmanager
def plotting() -> Iterator[None]:
    """Set the look of our plots, in which a `$` in a user's text is no formula."""
    import matplotlib.font_manager  # takes half a second, and sampling does without it

    installed = matplotlib.font_manager.get_font_names()
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "font.family": ["sans-serif", *(font for font in _FURTHER_FONTS if font in installed)],
            "axes.spines.top": False,
            "axes.spines.right": False,
            "font.size": 9,
            "legend.frameon": False,
            "figure.constrained_layout.use": True,
            "figure.constrained_layout.h_pad": 0.08,
        }
    ):
        yield


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height))


def to_png(figure: "Figure") -> bytes:
    out = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        figure.savefig(out, format="png", dpi=110)
    for warning in map(str, (entry.message for entry in caught)):
        if warning.startswith(("Glyph", "Matplotlib currently does not support")):
            _warn_of_fonts()
        else:
            warn(warning)
    return out.getvalue()


@cache  # once, where matplotlib warns for each character of each plot
def _warn_of_fonts() -> None:
    warn(
        "the plots show boxes for characters that their fonts lack; "
        "for Chinese, Japanese or Korean, install Noto Sans CJK"
    )


def write_png(path: Path, png: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(png)
