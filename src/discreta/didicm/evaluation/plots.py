"""The figures of DiDiCM's report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from discreta.didicm.evaluation.metrics import Outcomes

MOST_CLASSES = 30
_WIDTH = 4.2  # inches, at which the text can still be read on a phone


def _short(name: str) -> str:
    return name if len(name) <= 22 else f"{name[:21]}…"


def reliability(outcomes: Outcomes) -> Figure:
    figure = Figure((_WIDTH, 3.2))
    axes = figure.subplots()
    counts, confidence, accuracy = outcomes.reliability()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(confidence, accuracy, lw=1)
    axes.scatter(confidence, accuracy, 8 + 300 * counts / counts.sum(), clip_on=False)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1.04))
    return figure


def accuracy_by_coverage(outcomes: Outcomes) -> Figure:
    figure = Figure((_WIDTH, 3.2))
    axes = figure.subplots()
    axes.plot(*outcomes.accuracy_by_coverage())
    axes.set(xlabel="share of images kept", ylabel="accuracy")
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
    axes.set(xlabel="predicted", ylabel="label")
    return figure


def accuracy_by_cost(curves: Mapping[str, Sequence[tuple[float, float]]]) -> Figure:
    figure = Figure((_WIDTH, 3.2))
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
    """Plot each picture beside its label and the four likeliest other classes, surest first.

    `probs` is [times, pictures, K].
    """
    figure = Figure((_WIDTH + 0.8, 1.5 * len(pictures) + 0.3))
    grid = figure.add_gridspec(len(pictures), 2, width_ratios=[1, 2.6])
    for row, index in enumerate(np.argsort(-probs[-1].max(1), kind="stable")):
        shown = figure.add_subplot(grid[row, 0])
        shown.imshow(pictures[index])
        shown.set_title(f"label: {_short(classes[labels[index]])}", size=9)
        shown.axis("off")
        axes = figure.add_subplot(grid[row, 1])
        ranked = np.argsort(-probs[-1, index], kind="stable")
        top = ranked[:5] if labels[index] in ranked[:5] else [*ranked[:4], labels[index]]
        lines = [axes.plot(times, probs[:, index, c], lw=1 + (c == labels[index]))[0] for c in top]
        names = [_short(classes[c]) for c in top]
        axes.legend(lines, names, fontsize=7, loc="upper left", labelspacing=0.2)
        axes.set(xlim=(times[0], 0), ylim=(0, 1.02), ylabel="probability")
    axes.set(xlabel="diffusion time")
    return figure
