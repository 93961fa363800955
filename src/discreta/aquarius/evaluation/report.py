"""Aquarius's sample grids and HTML report."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from discreta.aquarius.evaluation.copying import Neighbours
from discreta.files import write_json
from discreta.report import Part, new_figure, plotting, to_png, write_png, write_report
from discreta.training.task import Row

_CURVES = {
    "loss": "training loss",
    "val_loss": "validation loss",
    "clip_ratio": "clip_ratio, with its 95% interval",
    "zero_share": "share of zero codes",
    "flip_share": "codes changed between logs",
    "max_activation": "largest activation",
    "input_dependence": "dependence on the input",
    "lr": "learning rate",
}
_MOST_GRIDS = 8
_SHOWN_SIDE, _MOST_SHOWN_SIDE, _GAP = 96, 224, 4


def write_grid(
    path: Path, images: Sequence[Image.Image], prompts: Sequence[str], lines: int = 2
) -> None:
    small = max(images[0].size) <= 64
    columns, side, wrap = (
        (min(10, len(images)), 0.95, 16) if small else (min(4, len(images)), 2.4, 42)
    )
    rows = -(-len(images) // columns)
    with plotting():
        figure = new_figure(side * columns, (side + 0.11 + 0.12 * lines) * rows)
        for index, (image, prompt) in enumerate(zip(images, prompts, strict=True), 1):
            axes = figure.add_subplot(rows, columns, index)
            axes.imshow(image, interpolation="nearest" if small else None)
            axes.set_title(textwrap.fill(prompt, wrap, max_lines=lines, placeholder="…"), size=7)
            axes.axis("off")
        write_png(path, to_png(figure))


def write_results(
    folder: Path,
    images: Sequence[Image.Image],
    prompts: Sequence[str],
    history: Sequence[Row],
    metrics: Mapping[str, Any],
    neighbours: Neighbours | None,
    further: Sequence[Part] = (),
) -> None:
    write_grid(folder / "samples.png", images, prompts)
    write_json(folder / "metrics.json", metrics)
    copying = [_nearest_images(images, prompts, neighbours)] if neighbours else []
    write_run_report(folder, history, metrics, [*further, *copying])


def write_run_report(
    folder: Path,
    history: Sequence[Row],
    metrics: Mapping[str, Any] | None = None,
    further: Sequence[Part] = (),
) -> None:
    """Write `report.html` from the log, the metrics if any, and the grids that are in `folder`."""
    parts = []
    if metrics:
        rows = [[k, f"{v:.4g}" if isinstance(v, float) else v] for k, v in metrics.items()]
        parts.append(Part("Results", table=[["measure", "value"], *rows]))
        parts.append(
            Part("Samples", "From the packed model.", png=(folder / "samples.png").read_bytes())
        )
    parts += further
    if history:
        with plotting():
            parts.append(Part("Curves", _saturation(history), png=_curves(history)))
    grids = sorted(folder.glob(f"samples/step-{'[0-9]' * 8}.png"), reverse=True)
    for grid in grids[:: max(1, -(-len(grids) // _MOST_GRIDS))]:
        heading = f"Step {int(grid.stem.removeprefix('step-')):,}"
        parts.append(Part(heading, "The averaged weights, on fixed seeds.", png=grid.read_bytes()))
    write_report(folder / "report.html", "Aquarius", parts)


def _nearest_images(
    images: Sequence[Image.Image], prompts: Sequence[str], found: Neighbours
) -> Part:
    among = f"{found.searched:,}" + (f" of the {found.total:,}" * (found.searched < found.total))
    text = (
        f"Each sample is on the left, and the nearest of {among} training images on its right. "
        "The distance is the root mean square difference of their pixels, out of 255. For real "
        f"images that were held out, its median is {found.usual_distance:.1f}; "
        "a sample that is much nearer than that may be a copy."
    )
    figures = [
        (
            f"{textwrap.shorten(prompt, 120, placeholder='…')}\ndistance {far:.1f}",
            _pair(ours, theirs),
        )
        for prompt, ours, theirs, far in zip(
            prompts, images, found.images, found.distances, strict=True
        )
    ]
    return Part("Nearest training images", text, figures=figures)


def _pair(left: Image.Image, right: Image.Image) -> bytes:
    side = max(left.size)
    zoom = max(_SHOWN_SIDE // side, min(1, _MOST_SHOWN_SIDE / side))
    width, height = (max(1, round(zoom * length)) for length in left.size)
    method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS
    pair, out = Image.new("RGB", (2 * width + _GAP, height), "white"), io.BytesIO()
    pair.paste(left.resize((width, height), method))
    pair.paste(right.resize((width, height), method), (width + _GAP, 0))
    pair.save(out, "png")
    return out.getvalue()


def _saturation(history: Sequence[Row]) -> str:
    row = next((row for row in reversed(history) if "saturation_t" in row), None)
    if row is None:
        return ""
    return (
        f"Over the last evaluations, {'clip_ratio' if 'clip_ratio' in row else 'validation loss'} "
        f"moves by {row['saturation_slope']:.3g} in 10,000 steps (t = {row['saturation_t']:.2f}). "
        "With t between -2 and 2, further progress is not evident."
    )


def _curves(history: Sequence[Row]) -> bytes:
    series = {key: rows for key in _CURVES if (rows := [row for row in history if key in row])}
    height = -(-len(series) // 3)
    figure = new_figure(9.5, 2.3 * height)
    for index, (key, rows) in enumerate(series.items(), 1):
        axes, steps = figure.add_subplot(height, 3, index), [row["step"] for row in rows]
        axes.plot(steps, [row[key] for row in rows], ".-" if len(rows) < 30 else "-")
        if key == "clip_ratio":
            low, high = ([row[f"{key}_{end}"] for row in rows] for end in ("low", "high"))
            axes.fill_between(steps, low, high, alpha=0.2)
        axes.set(title=_CURVES[key], xlabel="step")
    return to_png(figure)
