"""A study's results as Markdown, CSV and a plot."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from discreta.didicm.evaluation.metrics import TOP
from discreta.files import check_replaceable, format_csv, write_text
from discreta.report import plotting, to_png, write_png

_CHECKPOINTS = {"best": "Best checkpoint by validation", "last": "Last checkpoint"}
# Each metric's heading, factor and decimals.
_METRICS = {
    "top1": ("Top-1 %", 100, 2),
    "top5": ("Top-5 %", 100, 2),
    "nll": ("NLL", 1, 3),
    "ece": ("ECE", 1, 3),
    "nll_tempered": ("NLL, tempered", 1, 3),
    "ece_tempered": ("ECE, tempered", 1, 3),
}


@dataclass(frozen=True)
class Result:
    condition: str
    model: str
    lr: float
    values: dict[str, Any]

    def metric(self, checkpoint: str, name: str) -> float:
        metrics = self.values[checkpoint]
        tempered = name.endswith("_tempered")
        return (metrics if tempered else metrics["uncalibrated"])[name.removesuffix("_tempered")]


Groups = dict[tuple[str, str], list[Result]]


def check_tables(folder: Path) -> None:
    """Raise unless `write_tables` would replace only an earlier study's files."""
    check_replaceable(*(folder / f"study.{ending}" for ending in ("md", "csv", "png")))


def write_tables(folder: Path, results: Sequence[Result]) -> None:
    groups: Groups = {}
    for result in results:
        groups.setdefault((result.condition, result.model), []).append(result)
    write_text(folder / "study.md", "\n".join(_markdown(groups)))
    write_text(folder / "study.csv", format_csv(_csv_rows(groups)))
    with plotting():
        write_png(folder / "study.png", to_png(_plot(groups)))


def _mean_and_spread(runs: list[Result], checkpoint: str, name: str) -> tuple[float, float | None]:
    values = [run.metric(checkpoint, name) for run in runs]
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None


def _markdown(groups: Groups) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    runs = next(iter(groups.values()))
    yield (
        f"Mean ± standard deviation over {len(runs)} seed(s), on the "
        f"{runs[0].values['best']['split']} split. Tempered is after temperature scaling.\n"
    )
    classes = max(len(runs[0].values["best"]["per_class"]) for runs in groups.values())
    shown = {name: style for name, style in _METRICS.items() if name != "top5" or classes > TOP}
    for checkpoint, title in _CHECKPOINTS.items():
        yield f"### {title}\n"
        yield line(["Condition", "Model", "lr", *(heading for heading, _, _ in shown.values())])
        yield "|---" * (3 + len(shown)) + "|"
        for names, runs in groups.items():
            cells = [re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(name.split())) for name in names]
            cells.append(f"{runs[0].lr:g}")
            for name, (_, factor, decimals) in shown.items():
                numbers = _mean_and_spread(runs, checkpoint, name)
                cells.append(
                    " ± ".join(f"{factor * n:.{decimals}f}" for n in numbers if n is not None)
                )
            yield line(cells)
        yield ""


def _csv_rows(groups: Groups) -> Iterator[list[Any]]:
    columns = [f"{name}_{kind}" for name in _METRICS for kind in ("mean", "std")]
    yield ["condition", "model", "checkpoint", "lr", "seeds", *columns]
    for names, runs in groups.items():
        for checkpoint in _CHECKPOINTS:
            numbers = [n for name in _METRICS for n in _mean_and_spread(runs, checkpoint, name)]
            yield [*names, checkpoint, runs[0].lr, len(runs), *numbers]


def _plot(groups: Groups) -> Figure:
    conditions = list(dict.fromkeys(condition for condition, _ in groups))
    models = list(dict.fromkeys(model for _, model in groups))
    figure = Figure((max(8, 2.4 * len(conditions)), 3.8))
    for axes, name in zip(figure.subplots(1, 2), ("top1", "nll"), strict=True):
        heading, factor, _ = _METRICS[name]
        marks = []
        for index, model in enumerate(models):
            numbers = [_mean_and_spread(groups[c, model], "best", name) for c in conditions]
            means, spreads = factor * np.array(numbers, dtype=float).T
            places = np.arange(len(conditions)) + 0.6 * ((index + 0.5) / len(models) - 0.5)
            marks.append(axes.errorbar(places, means, spreads, fmt="o", capsize=2, ms=4))
        axes.set_xticks(range(len(conditions)), [c.replace(", ", "\n") for c in conditions], size=7)
        axes.set(ylabel=f"{heading}, best checkpoint")
    figure.legend(marks, models, loc="outside upper center", ncols=min(4, len(models)))
    return figure
