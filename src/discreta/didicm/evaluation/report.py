"""DiDiCM's HTML report."""

import base64
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from discreta.console import progress
from discreta.data.labelled import Labelled
from discreta.didicm.data.preprocessing import Preprocessing, to_batches, to_pixels
from discreta.didicm.data.splits import CROSS_VALIDATION
from discreta.didicm.evaluation import plots
from discreta.didicm.evaluation.audit import SHOWN, Audit, thumbnail
from discreta.didicm.evaluation.corruption import described
from discreta.didicm.evaluation.metrics import NOTHING_MEASURED, TOP, Outcomes, on_seen_images
from discreta.didicm.evaluation.review_page import review_parts
from discreta.didicm.networks.conditioning import BayesHead, ConditionedHead
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import encode, posterior
from discreta.report import Part, Result, plotting, public_name, to_png, write_png, write_report

# The images, CP's step counts and CL's particle counts of the plot of accuracy against cost.
_CHEAP_CURVES = (256, (1, 2, 4, 8, 16), (1, 4, 16))
_COSTLY_CURVES = (64, (1, 2, 4, 8), (1, 4))
_PLOTTED = (0.1, 0.6, 0.9, 0.95, 0.98, 1)  # ranks by confidence, of the images with a trajectory
_BY_CLASS = {"recall": "recall", "precision": "precision", "coverage": "in set"}
_MOST_ROWS = 100
_FIGURES = {
    "top1": ("Top-1", ".2%", "The share of images whose label is the likeliest class."),
    "balanced_top1": ("Balanced top-1", ".2%", "The same, with every class counting alike."),
    "top5": ("Top-5", ".2%", "The share whose label is among the five likeliest."),
    "nll": ("NLL", ".3f", "The mean of -log p, for the label's probability p; lower is better."),
    "brier": ("Brier score", ".3f", "The squared error of the probabilities; lower is better."),
    "ece": ("ECE", ".3f", "The mean gap between confidence and accuracy; lower is better."),
}


def write_evaluation(
    folder: Path,
    classifier: Classifier,
    path: str | None,
    data: Sequence[Labelled],
    outcomes: Outcomes,
    metrics: Mapping[str, Any],
    audit: Audit | None,
) -> None:
    """Write `report.html`, and for a diffusion model `trajectories.png`.

    `outcomes` are those of all of `data`, in its order. `path` is where that was read from.
    """
    with plotting():
        audited = _audited(audit, classifier.classes, path) if audit else []
        parts = [Part("Results", NOTHING_MEASURED), *audited]
        if metrics.get("measured", True):
            parts = [
                _summary(metrics),
                _classes(metrics["per_class"]),
                _worst_errors(data, outcomes, path),
                *audited,
                _uncertainty(outcomes),
                _confusion(outcomes, classifier.classes),
            ]
        if classifier.config.model.objective == "didicm":
            parts += _diffusion(classifier, data, outcomes.confidence)
            write_png(folder / "trajectories.png", parts[-1].png)
    config = classifier.config.shareable()
    source = "the embedded digits" if classifier.data_fingerprint else "a data set given in Python"
    write_report(
        folder / "report.html",
        f"{config.model.backbone.removeprefix('./')}, {config.model.objective}",
        parts,
        run=config.output_dir or "an imported model",
        data=public_name(path) if path else source,
    )


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def _summary(metrics: Mapping[str, Any]) -> Part:
    text = f"{metrics['count']:,} images ({metrics['split']})"
    text += f"; weights of step {metrics['step']:,}." if metrics["step"] else "."
    if metrics["split"] == CROSS_VALIDATION:
        text += (
            " Each was classified by a head that was fitted without it. The labels are taken as "
            "given, so wrong ones make these figures look worse."
        )
    elif seen := on_seen_images(metrics):
        text += f" {seen}"
    if corruption := metrics.get("corruption"):
        text += f" {described(corruption)}"
    results = []
    for key, (name, style, meaning) in _FIGURES.items():
        if key == "top5" and len(metrics["per_class"]) <= TOP:
            continue
        if (raw := format(metrics["uncalibrated"][key], style)) != format(metrics[key], style):
            meaning += f" Without the temperature of {metrics['temperature']:.2f}, it is {raw}."
        results.append(Result(name, format(metrics[key], style), meaning))
    if sets := metrics["sets"]:
        meaning = (
            f"The share of prediction sets that hold the label; they aim at {sets['target']:.0%}"
            f"{' in each class' * sets['per_class']}, and have "
            f"{sets['mean_size']:.2f} classes on average."
        )
        results.append(Result("Coverage", f"{sets['coverage']:.1%}", meaning))
    return Part("Results", text, results=results)


def _classes(entries: Sequence[Mapping[str, Any]]) -> Part:
    ranked = sorted(entries, key=lambda e: (not e["count"], e["recall"] or 0, -e["count"]))
    rows = [
        [entry["class"], entry["count"], *(_percent(entry.get(key)) for key in _BY_CLASS)]
        for entry in ranked[:_MOST_ROWS]
    ]
    text = (
        "The weakest come first. Recall is the share of a class's images that the model got right, "
        "and precision the share of its answers of that class that were right. The last column is "
        "the share of its images whose prediction set holds it."
    )
    if len(entries) > _MOST_ROWS:
        text += f" These are {_MOST_ROWS} of {len(entries):,}; metrics.json has them all."
    return Part("Classes", text, [["class", "images", *_BY_CLASS.values()], *rows])


def _uncertainty(outcomes: Outcomes) -> Part:
    figures = {
        "A calibrated model lies on the diagonal. Larger dots hold more images.": plots.reliability,
        "Accuracy when only the most confident images are kept.": plots.accuracy_by_coverage,
    }
    drawn = [(caption, to_png(plot(outcomes))) for caption, plot in figures.items()]
    return Part("Uncertainty", figures=drawn)


def _confusion(outcomes: Outcomes, classes: Sequence[str]) -> Part:
    some = f", for the {plots.MOST_CLASSES} classes with the most errors"
    text = f"Counts of images{some * (len(classes) > plots.MOST_CLASSES)}."
    return Part("Confusion matrix", text, png=to_png(plots.confusion(outcomes, classes)))


def file_names(paths: Collection[str], data_path: str | None) -> dict[str, str]:
    """Return a name for each file that tells it from the others, and omits its owner's folders.

    That is its path within the data or, if it lies elsewhere, as little of its end as will do.
    """
    place = Path(data_path).expanduser().resolve() if data_path else None
    root = place.parent if place and place.is_file() else place
    names = {}
    for path in paths:
        parts = Path(path).parts
        others = [Path(other).parts for other in paths if other != path]
        lengths = range(2, len(parts))
        length = next((n for n in lengths if all(o[-n:] != parts[-n:] for o in others)), len(parts))
        if root and Path(path).is_relative_to(root):
            length = len(parts) - len(root.parts)
        names[path] = "/".join(parts[-length:])
    return names


def _located(data: Sequence[Labelled], places: np.ndarray) -> list[tuple[Labelled, int]]:
    """Return the part and the index in it of each place, counted through all the parts."""
    starts = np.cumsum([0, *map(len, data)])
    owners = np.searchsorted(starts, places, "right") - 1
    return [(data[k], int(place - starts[k])) for k, place in zip(owners, places, strict=True)]


def _worst_errors(data: Sequence[Labelled], outcomes: Outcomes, path: str | None) -> Part:
    # Confidences near 1 round to the same number, and the label's probability then decides.
    ranked = np.lexsort([outcomes.true_probability, -outcomes.confidence])
    errors = ranked[~outcomes.correct[ranked]]
    shown = dict(zip(errors[:SHOWN], _located(data, errors[:SHOWN]), strict=True))
    names = file_names([part.images.name(part.rows[i]) for part, i in shown.values()], path)
    figures = []
    for place, (part, index) in shown.items():
        lines = [
            f"label: {part.classes[part.labels[index]]}",
            f"model: {part.classes[outcomes.predicted[place]]}, {outcomes.confidence[place]:.0%}",
            names[part.images.name(part.rows[index])],
        ]
        figures.append(("\n".join(lines), thumbnail(part.load(index))))
    text = f"The model's mistakes, the surest first: {len(figures)} of {len(errors):,}."
    return Part("The worst errors", text if figures else "The model made none.", figures=figures)


def _audited(audit: Audit, classes: Sequence[str], data_path: str | None) -> list[Part]:
    audit = replace(audit, names=audit.names or file_names(audit.thumbnails, data_path))
    figures = [
        (
            f"pair {n}, {pair[f'{side}split']}\n{audit.names[pair[f'{side}path']]}",
            base64.b64decode(audit.thumbnails[pair[f"{side}path"]]),
        )
        for n, pair in enumerate(audit.duplicates[:SHOWN], 1)
        for side in ("twin_", "")
    ]
    text = audit.on_copies
    if len(audit.duplicates) > SHOWN:
        text += f" These are the first {SHOWN}; `discreta didicm audit` lists them all."
    return [*review_parts(audit, classes), Part("Copies", text, figures=figures)]


def _diffusion(
    classifier: Classifier, data: Sequence[Labelled], confidence: np.ndarray
) -> list[Part]:
    # Every query of a network that is conditioned throughout is a whole pass.
    cheap = isinstance(classifier.network, ConditionedHead | BayesHead)
    count, steps, particles = _CHEAP_CURVES if cheap else _COSTLY_CURVES
    picked = np.random.default_rng(0).permutation(len(confidence))[:count]
    ranked = picked[np.argsort(-confidence[picked], kind="stable")]
    plotted = ranked[np.unique((np.array(_PLOTTED) * (len(ranked) - 1)).astype(int))]
    trajectories = _trajectories(classifier, *_prepared(classifier, data, plotted))
    if isinstance(classifier.network, BayesHead):  # one step gives its answer, so more add nothing
        return [trajectories]
    pictures, labels = _prepared(classifier, data, picked)
    features = [encode(classifier, pixels) for pixels in to_pixels(pictures).split(32)]

    def point(**settings: Any) -> tuple[float, float]:
        sampler = classifier.with_sampler(**settings)
        results = [posterior(sampler, batch) for batch in progress(features, "comparing samplers")]
        predicted = np.concatenate([result.probs.argmax(1).cpu().numpy() for result in results])
        nfe = sum(result.nfe * len(result.probs) for result in results) / len(labels)
        return nfe, float((predicted == labels).mean())

    curves = {
        f"CP, 1 to {steps[-1]} steps": [point(method="cp", steps=n) for n in steps],
        f"CL, 2 steps, 1 to {particles[-1]} particles": [
            point(method="cl", steps=2, particles=n) for n in particles
        ],
    }
    text = f"On {len(labels)} of the images, with the {classifier.config.sampler.solver} solver."
    return [
        Part("Accuracy against cost", text, png=to_png(plots.accuracy_by_cost(curves))),
        trajectories,
    ]


def _prepared(
    classifier: Classifier, data: Sequence[Labelled], places: np.ndarray
) -> tuple[list[Image.Image], np.ndarray]:
    """Return the images at `places` as the model sees them, and their labels."""
    prepare = Preprocessing.of(classifier.config)
    located = _located(data, places)
    pictures = [prepare(part.load(index), int(part.rows[index])) for part, index in located]
    return pictures, np.array([part.labels[index] for part, index in located])


def _trajectories(classifier: Classifier, pictures: list[Image.Image], labels: np.ndarray) -> Part:
    features = torch.cat([encode(classifier, pixels) for pixels in to_batches(pictures)])
    path = posterior(classifier, features, trajectory=True)
    assert path.trajectory is not None
    probs = path.trajectory.cpu().numpy()
    text = (
        "Some images as the model sees them, from the one of which it ends surest to the least "
        "sure. The label is drawn thick. These are the sampler's own probabilities, before any "
        "temperature or balancing of the classes."
    )
    figure = plots.trajectories(pictures, labels, path.times, probs, classifier.classes)
    return Part("Class probabilities over diffusion time", text, png=to_png(figure))
