"""Aquarius's sample grids and HTML report."""

import io
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from PIL import Image

from discreta.aquarius.config import Config
from discreta.aquarius.evaluation.copying import Neighbours
from discreta.aquarius.evaluation.results import copying_verdict, results
from discreta.data.captioned import caption_for
from discreta.files import PathLike, write_json
from discreta.report import Part, new_figure, plotting, public_name, to_png, write_png, write_report
from discreta.training.run_folder import RECORD, read_record
from discreta.training.task import Row

_CURVES = {
    "loss": "training loss (lower is better)",
    "val_loss": "validation loss (lower is better)",
    "clip_ratio": "CLIP ratio (higher is better)",
    "zero_share": "share of weights that are 0",
    "flip_share": "share of codes changed between logs",
    "max_activation": "largest activation",
    "input_dependence": "dependence on the input",
    "lr": "learning rate",
}
_UNSEEN_COLOUR = "#b45309"
_MOST_GRIDS = 8
_SHOWN_SIDE = 96
_MOST_SHOWN_SIDE = 224
_GAP = 4


@dataclass(frozen=True)
class Subject:
    run: str
    data: str = ""
    unseen_prompts: frozenset[str] = frozenset()
    """Those of the classes that were kept out of training."""

    @classmethod
    def of(cls, model: PathLike, training: Mapping[str, Any], other_data: str | None) -> Self:
        """`training` is what a model file records of its run."""
        data = Config.from_stored(training.get("config", {})).data
        if path := other_data or data.path:
            name = public_name(path)
        elif training.get("data_fingerprint"):
            name = "the embedded digits"
        else:
            name = "a data set given in Python"
        unseen = (caption_for(label, data.caption_template) for label in data.unseen_classes)
        return cls(public_name(model), name, frozenset(unseen))

    @classmethod
    def of_run(cls, run: Path) -> Self:
        record = read_record(run) if (run / RECORD).exists() else {}
        if "aquarius" not in record:  # a conversion that only rounds, or that stays a pipeline
            return cls(public_name(run))
        return cls.of(run, record["aquarius"]["training"], None)

    def marked(self, prompt: str) -> str:
        return f"{prompt} (unseen)" if prompt in self.unseen_prompts else prompt


def write_grid(
    path: Path,
    images: Sequence[Image.Image],
    prompts: Sequence[str],
    lines: int = 2,
    unseen: Collection[str] = (),
) -> None:
    """Write the images under their prompts, and mark those whose prompts are `unseen`."""
    small = max(images[0].size) <= 64
    columns = min(10 if small else 4, len(images))
    side = 0.95 if small else 2.4
    wrap = 16 if small else 42
    rows = -(-len(images) // columns)
    with plotting():
        figure = new_figure(side * columns, (side + 0.11 + 0.12 * (lines + bool(unseen))) * rows)
        for index, (image, prompt) in enumerate(zip(images, prompts, strict=True), 1):
            axes = figure.add_subplot(rows, columns, index)
            axes.imshow(image, interpolation="nearest" if small else None)
            axes.set_title(textwrap.fill(prompt, wrap, max_lines=lines, placeholder="…"), size=7)
            axes.set(xticks=[], yticks=[], frame_on=prompt in unseen)
            if prompt in unseen:
                axes.spines[:].set(visible=True, color=_UNSEEN_COLOUR, linewidth=2)
                axes.set_xlabel("unseen", size=7, color=_UNSEEN_COLOUR, labelpad=2)
        write_png(path, to_png(figure))


def write_preview(
    folder: Path, step: int, images: Sequence[Image.Image], prompts: Sequence[str]
) -> None:
    """Write the grid of a step of training, into the report's `folder` inside the run."""
    unseen = Subject.of_run(folder.parent).unseen_prompts
    write_grid(folder / "samples" / f"step-{step:08d}.png", images, prompts, unseen=unseen)


def write_results(
    folder: Path,
    images: Sequence[Image.Image],
    prompts: Sequence[str],
    history: Sequence[Row],
    metrics: Mapping[str, Any],
    neighbours: Neighbours | None,
    further: Sequence[Part] = (),
    subject: Subject | None = None,
) -> None:
    """Write the grid, the metrics and the report, by default of the run that holds `folder`."""
    subject = subject or Subject.of_run(folder.parent)
    write_grid(folder / "samples.png", images, prompts, unseen=subject.unseen_prompts)
    write_json(folder / "metrics.json", {**metrics, **(neighbours.metrics if neighbours else {})})
    drawn = f"From the packed model, on the {metrics['backend']} backend."
    if subject.unseen_prompts.intersection(prompts):
        drawn += " A class that is marked as unseen was kept out of training."
    parts = [
        Part("Results", results=results(metrics)),
        Part("Samples", drawn, png=(folder / "samples.png").read_bytes()),
        *further,
    ]
    if neighbours:
        parts.append(_nearest_images(images, [*map(subject.marked, prompts)], neighbours))
    _write_page(folder, subject, [*parts, *_course(folder, history)])


def write_run_report(folder: Path, history: Sequence[Row]) -> None:
    """Write the report of a run in progress, into its `folder` inside the run."""
    _write_page(folder, Subject.of_run(folder.parent), _course(folder, history))


def _write_page(folder: Path, subject: Subject, parts: Sequence[Part]) -> None:
    write_report(folder / "report.html", "Aquarius", parts, subject.run, subject.data)


def _course(folder: Path, history: Sequence[Row]) -> list[Part]:
    """Return the curves of the log, and some of the grids that are in `folder`."""
    parts = []
    if history:
        with plotting():
            parts.append(Part("Curves", _saturation(history), png=_curves(history)))
    grids = sorted(folder.glob(f"samples/step-{'[0-9]' * 8}.png"), reverse=True)
    for grid in grids[:: max(1, -(-len(grids) // _MOST_GRIDS))]:
        heading = f"Step {int(grid.stem.removeprefix('step-')):,}"
        parts.append(Part(heading, "The averaged weights, on fixed seeds.", png=grid.read_bytes()))
    return parts


def _nearest_images(
    images: Sequence[Image.Image], prompts: Sequence[str], found: Neighbours
) -> Part:
    text = (
        f"{copying_verdict(found.metrics)} Each sample is on the left, and its nearest training "
        "image on the right, the closest pair first. Their likeness is the share of fine detail "
        f"that they have in common, and above {found.bar:.2f} counts as a copy."
    )
    if found.searched < found.total:
        text += f" The search took a random part of all {found.total:,} training images."
    figures = []
    for index in sorted(range(len(images)), key=lambda i: -found.likenesses[i]):
        alike = found.likenesses[index]
        caption = f"{textwrap.shorten(prompts[index], 120, placeholder='…')}\nlikeness {alike:.2f}"
        caption += ": a copy" * (alike > found.bar)
        figures.append((caption, _pair(images[index], found.images[index])))
    return Part("Is it copying?", text, figures=figures)


def _pair(left: Image.Image, right: Image.Image) -> bytes:
    side = max(left.size)
    zoom = max(_SHOWN_SIDE // side, min(1, _MOST_SHOWN_SIDE / side))
    width, height = (max(1, round(zoom * length)) for length in left.size)
    method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS
    pair = Image.new("RGB", (2 * width + _GAP, height), "white")
    pair.paste(left.resize((width, height), method))
    pair.paste(right.resize((width, height), method), (width + _GAP, 0))
    out = io.BytesIO()
    pair.save(out, "png")
    return out.getvalue()


def _saturation(history: Sequence[Row]) -> str:
    row = next((row for row in reversed(history) if "saturation_t" in row), None)
    if row is None:
        return ""
    measure = "CLIP ratio" if "clip_ratio" in row else "validation loss"
    return (
        f"Over the last evaluations, the {measure} "
        f"moves by {row['saturation_slope']:.3g} in 10,000 steps (t = {row['saturation_t']:.2f}). "
        "With t between -2 and 2, further progress is not evident."
    )


def _curves(history: Sequence[Row]) -> bytes:
    series = {key: rows for key in _CURVES if (rows := [row for row in history if key in row])}
    height = -(-len(series) // 3)
    figure = new_figure(9.5, 2.3 * height)
    for index, (key, rows) in enumerate(series.items(), 1):
        axes = figure.add_subplot(height, 3, index)
        steps = [row["step"] for row in rows]
        axes.plot(steps, [row[key] for row in rows], ".-" if len(rows) < 30 else "-")
        if key == "clip_ratio":
            low, high = ([row[f"{key}_{end}"] for row in rows] for end in ("low", "high"))
            axes.fill_between(steps, low, high, alpha=0.2)
        axes.set(title=_CURVES[key], xlabel="step")
    return to_png(figure)
