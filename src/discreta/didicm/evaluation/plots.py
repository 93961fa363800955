"""The figures of DiDiCM's report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from discreta.didicm.evaluation.metrics import Outcomes

MOST_CLASSES = 30


def _short(name: str) -> str:
    return name if len(name) <= 22 else f"{name[:21]}…"


def uncertainty(outcomes: Outcomes) -> Figure:
    figure = Figure((8.5, 3.4))
    left, right = figure.subplots(1, 2)
    counts, confidence, accuracy = outcomes.reliability()
    left.plot([0, 1], [0, 1], ":", color="grey")
    left.plot(confidence, accuracy, lw=1)
    left.scatter(confidence, accuracy, 8 + 300 * counts / counts.sum(), clip_on=False)
    left.set(title="Reliability", xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
    right.plot(*outcomes.accuracy_by_coverage())
    right.set(title="Accuracy against coverage", xlabel="share of images kept", ylabel="accuracy")
    return figure


def confusion(outcomes: Outcomes, classes: Sequence[str]) -> Figure:
    """Plot the confusion matrix; of many classes, those with the most errors."""
    wrong = np.concatenate([outcomes.label, outcomes.predicted])[np.tile(~outcomes.correct, 2)]
    errors = np.bincount(wrong, minlength=len(classes))
    shown = np.sort(np.argsort(-errors, kind="stable")[:MOST_CLASSES])
    counts = (outcomes.label == shown[:, None]).astype(int) @ (outcomes.predicted[:, None] == shown)
    shares = counts / np.bincount(outcomes.label, minlength=len(classes))[shown, None].clip(1)
    side = 2.4 + 0.27 * len(shown)
    figure = Figure((side, side))
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        text = str(counts[row, column])
        axes.text(column, row, text, ha="center", va="center", size=7, color=colour)
    names = [_short(classes[i]) for i in shown]
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def accuracy_by_cost(curves: Mapping[str, Sequence[tuple[float, float]]]) -> Figure:
    figure = Figure((6, 3.2))
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), "o-", label=name, ms=4)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="network evaluations an image (NFE)", ylabel="top-1 accuracy")
    axes.legend()
    return figure


def trajectories(
    pictures: Sequence[Image.Image],
    labels: np.ndarray,
    times: Sequence[float],
    probs: np.ndarray,
    classes: Sequence[str],
) -> Figure:
    """Plot each picture beside its true class and the four likeliest others.

    `probs` is [times, pictures, K].
    """
    rows = -(-len(pictures) // 2)
    figure = Figure((9.5, 1.8 * rows + 0.2))
    grid = figure.add_gridspec(rows, 4, width_ratios=[1, 2.2, 1, 2.2])
    for index, picture in enumerate(pictures):
        shown, axes = figure.add_subplot(grid[2 * index]), figure.add_subplot(grid[2 * index + 1])
        shown.imshow(picture)
        shown.set_title(f"true: {_short(classes[labels[index]])}", size=9)
        shown.axis("off")
        ranked = np.argsort(-probs[-1, index], kind="stable")
        top = ranked[:5] if labels[index] in ranked[:5] else [*ranked[:4], labels[index]]
        lines = [axes.plot(times, probs[:, index, c], lw=1 + (c == labels[index]))[0] for c in top]
        names = [_short(classes[c]) for c in top]
        axes.legend(lines, names, fontsize=7, loc="upper left", labelspacing=0.2)
        axes.set(xlim=(times[0], 0), ylim=(0, 1.02), xlabel="diffusion time", ylabel="probability")
    return figure
