"""A study's results as Markdown, CSV and a plot."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from discreta.console import table_lines
from discreta.files import check_replaceable, format_csv, write_text
from discreta.report import plotting, to_png, write_png
from discreta.studies.config import StudyConfig
from discreta.versions import Stored


class Group(NamedTuple):
    lr: float
    results: list[Stored]

    def mean_and_std(self, study: StudyConfig, checkpoint: str, name: str) -> list[float | None]:
        values = [study.figure(result[checkpoint], name) for result in self.results]
        return [float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None]


Groups = dict[tuple[str, str], Group]


def check_tables(folder: Path) -> None:
    """Raise unless `write_tables` would replace only an earlier study's files."""
    check_replaceable(*(folder / f"study.{ending}" for ending in ("md", "csv", "png")))


def write_tables(folder: Path, study: StudyConfig, groups: Groups) -> None:
    write_text(folder / "study.md", "\n".join(_markdown(study, groups)))
    write_text(folder / "study.csv", format_csv(_csv_rows(study, groups)))
    with plotting():
        write_png(folder / "study.png", to_png(_plot(study, groups)))


def _markdown(study: StudyConfig, groups: Groups) -> Iterator[str]:
    metrics = [group.results[0][next(iter(study.checkpoints))] for group in groups.values()]
    remark, shown = study.legend(metrics)
    yield f"Mean ± standard deviation over {len({*study.seeds})} seed(s), {remark}\n"
    header = ["Condition", "Model", "lr", *(study.columns[name].heading for name in shown)]
    for checkpoint, title in study.checkpoints.items():
        rows = []
        for names, group in groups.items():
            cells = [re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(name.split())) for name in names]
            cells.append(f"{group.lr:g}")
            for name in shown:
                _, factor, decimals = study.columns[name]
                numbers = [n for n in group.mean_and_std(study, checkpoint, name) if n is not None]
                cells.append(" ± ".join(f"{factor * n:.{decimals}f}" for n in numbers))
            rows.append(cells)
        yield from [f"### {title}\n", *table_lines(header, rows, markdown=True), ""]


def _csv_rows(study: StudyConfig, groups: Groups) -> Iterator[list[object]]:
    columns = [f"{name}_{kind}" for name in study.columns for kind in ("mean", "std")]
    yield ["condition", "model", "checkpoint", "lr", "seeds", *columns]
    for names, group in groups.items():
        for checkpoint in study.checkpoints:
            numbers = [n for c in study.columns for n in group.mean_and_std(study, checkpoint, c)]
            yield [*names, checkpoint, group.lr, len(group.results), *numbers]


def _plot(study: StudyConfig, groups: Groups) -> Figure:
    conditions = list(dict.fromkeys(condition for condition, _ in groups))
    models = list(study.models)
    checkpoint = next(iter(study.checkpoints))
    figure = Figure((max(8, 2.4 * len(conditions)), 3.8))
    for axes, name in zip(figure.subplots(1, 2), study.plotted, strict=True):
        heading, factor, _ = study.columns[name]
        marks = []
        for index, model in enumerate(models):
            numbers = [groups[c, model].mean_and_std(study, checkpoint, name) for c in conditions]
            means, spreads = factor * np.array(numbers, dtype=float).T
            places = np.arange(len(conditions)) + 0.6 * ((index + 0.5) / len(models) - 0.5)
            marks.append(axes.errorbar(places, means, spreads, fmt="o", capsize=2, ms=4))
        axes.set_xticks(range(len(conditions)), [c.replace(", ", "\n") for c in conditions], size=7)
        axes.set(ylabel=f"{heading}, {checkpoint} checkpoint")
    figure.legend(marks, models, loc="outside upper center", ncols=min(4, len(models)))
    return figure
