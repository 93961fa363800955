"""A study's results: rows for pandas, tables in Markdown, CSV and HTML, and a plot."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from discreta.console import table_lines
from discreta.files import PathLike, check_replaceable, format_csv, write_text
from discreta.report import new_figure, plotting, to_png, write_png
from discreta.studies.config import StudyConfig
from discreta.versions import Stored

CLEAN = "none"
"""The corruption's name in the rows of the images as they are."""

_HTML = """<div><p>{{ remark }}</p>
{% for title, rows in tables.items() %}<h4>{{ title }}</h4><table>
<tr>{% for cell in header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>{% endfor %}
<img alt="The first table as a plot" style="max-width: 100%" src="data:image/png;base64,{{ png }}">
</div>"""

Row = dict[str, object]


@dataclass(frozen=True)
class Group:
    """One model under one condition and one corruption."""

    condition: str
    model: str
    corruption: str
    lr: float
    folders: Mapping[int, Path]
    """Of its runs, by their seeds."""
    scores: Sequence[Stored]
    """For each seed, each checkpoint's metrics."""


@dataclass(frozen=True, repr=False)
class Results:
    """What `study` returns. It prints as Markdown, and stands for its folder as a path."""

    folder: Path
    study: StudyConfig
    groups: Sequence[Group]

    @property
    def rows(self) -> list[Row]:
        """The rows of `study.csv`, as `pandas.DataFrame` takes them."""
        rows = []
        for group in self.groups:
            for checkpoint in self.study.checkpoints:
                row = self._names(group) | {"checkpoint": checkpoint, "lr": group.lr}
                row["seeds"] = len(group.scores)
                for name in self.study.columns:
                    row[f"{name}_mean"], row[f"{name}_std"] = self._spread(group, checkpoint, name)
                rows.append(row)
        return rows

    @property
    def runs(self) -> list[Row]:
        """The same with a row for each seed, which has its run's `folder`."""
        return [
            self._names(group)
            | {"checkpoint": checkpoint, "lr": group.lr, "seed": seed, "folder": folder}
            | {name: self.study.figure(scores[checkpoint], name) for name in self.study.columns}
            for group in self.groups
            for checkpoint in self.study.checkpoints
            for (seed, folder), scores in zip(group.folders.items(), group.scores, strict=True)
        ]

    @staticmethod
    def check_files(folder: Path) -> None:
        """Raise unless `write` would replace only an earlier study's files."""
        check_replaceable(*(folder / f"study.{ending}" for ending in ("md", "csv", "png")))

    def write(self) -> None:
        rows = self.rows
        write_text(self / "study.md", str(self))
        write_text(self / "study.csv", format_csv([[*rows[0]], *([*r.values()] for r in rows)]))
        write_png(self / "study.png", self._plot())

    def __fspath__(self) -> str:
        return str(self.folder)

    def __truediv__(self, name: PathLike) -> Path:
        return self.folder / name

    def __repr__(self) -> str:
        lines = [f"{self._legend()[0]}\n"]
        for checkpoint, title in self.study.checkpoints.items():
            rows = (map(_as_markdown, row) for row in self._cells(checkpoint))
            lines += [f"### {title}\n", *table_lines(self._header(), map(list, rows), True), ""]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        template = jinja2.Environment(autoescape=True).from_string(_HTML)
        return template.render(
            remark=self._legend()[0],
            header=self._header(),
            tables={title: self._cells(name) for name, title in self.study.checkpoints.items()},
            png=base64.b64encode(self._plot()).decode(),
        )

    @property
    def _has_corruptions(self) -> bool:
        return any(group.corruption != CLEAN for group in self.groups)

    def _names(self, group: Group) -> Row:
        names: Row = {"condition": group.condition, "model": group.model}
        return names | {"corruption": group.corruption} if self._has_corruptions else names

    def _spread(self, group: Group, checkpoint: str, name: str) -> list[float | None]:
        """Return the mean and the standard deviation, where there are any."""
        found = [self.study.figure(scores[checkpoint], name) for scores in group.scores]
        values = [value for value in found if value is not None]
        if len(values) < len(found):
            return [None, None]
        return [float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None]

    def _legend(self) -> tuple[str, list[str]]:
        checkpoint = next(iter(self.study.checkpoints))
        remark, shown = self.study.legend([group.scores[0][checkpoint] for group in self.groups])
        seeds = len(self.groups[0].scores)
        return f"Mean ± standard deviation over {seeds} seed(s), {remark}", shown

    def _header(self) -> list[str]:
        headings = [self.study.columns[name].heading for name in self._legend()[1]]
        return [*map(str.capitalize, self._names(self.groups[0])), "lr", *headings]

    def _cells(self, checkpoint: str) -> Iterator[list[str]]:
        shown = self._legend()[1]
        for group in self.groups:
            cells = [*map(str, self._names(group).values()), f"{group.lr:g}"]
            for name in shown:
                column = self.study.columns[name]
                numbers = [n for n in self._spread(group, checkpoint, name) if n is not None]
                texts = [f"{column.factor * number:.{column.decimals}f}" for number in numbers]
                cells.append(" ± ".join(texts) or "–")
            yield cells

    def _tick(self, group: Group) -> str:
        corruption = f"corruption: {group.corruption}" if self._has_corruptions else ""
        return "\n".join(filter(None, [*group.condition.split(", "), corruption]))

    def _plot(self) -> bytes:
        checkpoint = next(iter(self.study.checkpoints))
        names = [name for name in self._legend()[1] if self.study.columns[name].is_plotted]
        models = list(self.study.models)
        by_model = [[group for group in self.groups if group.model == model] for model in models]
        ticks = [self._tick(group) for group in by_model[0]]
        with plotting():
            figure = new_figure(max(8, 1.2 * len(names) * len(ticks)), 3.8)
            for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
                column = self.study.columns[name]
                marks = []
                for index, groups in enumerate(by_model):
                    numbers = [self._spread(group, checkpoint, name) for group in groups]
                    means, spreads = column.factor * np.array(numbers, dtype=float).T
                    places = np.arange(len(ticks)) + 0.6 * ((index + 0.5) / len(models) - 0.5)
                    marks.append(axes.errorbar(places, means, spreads, fmt="o", capsize=2, ms=4))
                axes.set_xticks(range(len(ticks)), ticks, size=7)
                axes.set(xlim=(-0.5, len(ticks) - 0.5), ylabel=column.heading)
            figure.legend(marks, models, loc="outside upper center", ncols=min(4, len(models)))
            figure.supxlabel(self.study.checkpoints[checkpoint], size=9)
            return to_png(figure)


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(text.split()))
