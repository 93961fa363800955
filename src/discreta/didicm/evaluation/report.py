"""DiDiCM's HTML report."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.didicm.data.preprocessing import Preprocessing, to_pixels
from discreta.didicm.data.splits import CROSS_VALIDATION
from discreta.didicm.evaluation import plots
from discreta.didicm.evaluation.audit import SHOWN, Audit, thumbnail
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.networks.conditioning import BayesHead, ConditionedHead
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import encode, encoded, posterior
from discreta.report import Part, plotting, to_png, write_png, write_report

# The images, CP's step counts and CL's particle counts of the plot of accuracy against cost.
_CHEAP_CURVES = (256, (1, 2, 4, 8, 16), (1, 4, 16))
_COSTLY_CURVES = (64, (1, 2, 4, 8), (1, 4))
_BY_CLASS = {"recall": "recall", "precision": "precision", "coverage": "in their prediction set"}


def write_evaluation(
    folder: Path,
    classifier: Classifier,
    data: Labelled,
    outcomes: Outcomes,
    metrics: Mapping[str, Any],
    audit: Audit | None,
) -> None:
    """Write `report.html`, and for a diffusion model `trajectories.png`.

    The pictures come from `data`, whose outcomes are the first in `outcomes`.
    """
    with plotting():
        parts = [
            _summary(metrics),
            Part(
                "Uncertainty",
                "A calibrated model lies on the diagonal; larger dots hold more images. "
                "Coverage keeps the most confident images, and sets the others aside.",
                png=to_png(plots.uncertainty(outcomes)),
            ),
            Part(
                "Confusion matrix",
                f"Counts of images, for up to {plots.MOST_CLASSES} classes with the most errors.",
                png=to_png(plots.confusion(outcomes, classifier.classes)),
            ),
        ]
        parts += [_worst_errors(data, outcomes), *(_audited(audit) if audit else [])]
        if classifier.config.model.objective == "didicm":
            parts += _diffusion(classifier, data, outcomes.confidence)
            write_png(folder / "trajectories.png", parts[-1].png)
    rows = [
        [entry["class"], entry["count"], *(_percent(entry.get(key)) for key in _BY_CLASS)]
        for entry in metrics["per_class"]
    ]
    parts.append(Part("Classes", table=[["class", "images", *_BY_CLASS.values()], *rows]))
    model = classifier.config.model
    write_report(folder / "report.html", f"{model.backbone}, {model.objective}", parts)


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
    if sets := metrics["sets"]:
        text += (
            f" Prediction sets for {sets['target']:.0%} hold the true class of "
            f"{sets['coverage']:.1%} of them, with {sets['mean_size']:.2f} classes on average."
        )
    versions = {"as sampled": metrics["uncalibrated"]}
    if metrics["temperature"] != 1:
        versions[f"at temperature {metrics['temperature']:.2f}"] = metrics
    rows = [
        [name, *(f"{m[key]:.2%}" for key in ("top1", "balanced_top1", "top5"))]
        + [f"{m[key]:.3f}" for key in ("nll", "brier", "ece")]
        for name, m in versions.items()
    ]
    return Part("Results", text, [["", "top-1", "balanced", "top-5", "NLL", "Brier", "ECE"], *rows])


def _short(path: str) -> str:
    return str(Path(*Path(path).parts[-2:]))


def _worst_errors(data: Labelled, outcomes: Outcomes) -> Part:
    errors = np.flatnonzero(~outcomes.correct[: len(data)])
    figures = []
    for i in errors[np.argsort(-outcomes.confidence[errors], kind="stable")[:SHOWN]]:
        label, predicted = data.classes[data.labels[i]], data.classes[outcomes.predicted[i]]
        caption = f"label: {label}\nmodel: {predicted}, {outcomes.confidence[i]:.0%}"
        if isinstance(data.images, FileImages):
            caption += f"\n{_short(data.images.path(int(data.rows[i])))}"
        figures.append((caption, thumbnail(data, i)))
    text = "The mistakes that the model was surest of." if figures else "The model made none."
    return Part("The worst errors", text, figures=figures)


def _audited(audit: Audit) -> list[Part]:
    def figure(path: str, caption: str) -> tuple[str, bytes]:
        return f"{caption}\n{_short(path)}", base64.b64decode(audit.thumbnails[path])

    def told(text: str, found: list[Any]) -> str:
        rest = f" These are the first {SHOWN}; `discreta didicm audit` lists them all."
        return text + rest * (len(found) > SHOWN)

    suspects, pairs = audit.suspects, audit.duplicates
    return [
        Part(
            "Labels that look wrong",
            told(f"{len(suspects):,} of the {audit.count:,} images in all splits.", suspects),
            figures=[
                figure(s["path"], f"label: {s['label']}\nlooks like: {s['suggested']}")
                for s in suspects[:SHOWN]
            ],
        ),
        Part(
            "Near-duplicates across splits",
            told(f"A held-out twin flatters the model. Pairs found: {len(pairs):,}.", pairs),
            figures=[
                figure(pair[f"{side}path"], f"pair {n}, {pair[f'{side}split']}")
                for n, pair in enumerate(pairs[:SHOWN], 1)
                for side in ("twin_", "")
            ],
        ),
    ]


def _diffusion(classifier: Classifier, data: Labelled, confidence: np.ndarray) -> list[Part]:
    # Every query of a network that is conditioned throughout is a whole pass.
    cheap = isinstance(classifier.network, ConditionedHead | BayesHead)
    count, steps, particles = _CHEAP_CURVES if cheap else _COSTLY_CURVES
    picked = np.random.default_rng(0).permutation(len(data))[:count]
    data = data.subset(picked)
    trajectories = _trajectories(classifier, data, confidence[picked])
    if isinstance(classifier.network, BayesHead):  # one step gives its answer, so more add nothing
        return [trajectories]
    features = [values for _, values in encoded(classifier, data, 32)]

    def point(**settings: Any) -> tuple[float, float]:
        results = [posterior(classifier.with_sampler(**settings), batch) for batch in features]
        predicted = np.concatenate([result.probs.argmax(1).cpu().numpy() for result in results])
        nfe = sum(result.nfe * len(result.probs) for result in results) / len(data)
        return nfe, float((predicted == data.labels).mean())

    curves = {
        f"CP, 1 to {steps[-1]} steps": [point(method="cp", steps=n) for n in steps],
        f"CL, 2 steps, 1 to {particles[-1]} particles": [
            point(method="cl", steps=2, particles=n) for n in particles
        ],
    }
    text = f"On {len(data)} of the images, with the {classifier.config.sampler.solver} solver."
    return [
        Part("Accuracy against cost", text, png=to_png(plots.accuracy_by_cost(curves))),
        trajectories,
    ]


def _trajectories(classifier: Classifier, data: Labelled, confidence: np.ndarray) -> Part:
    places = (np.array([0.1, 0.6, 0.9, 0.95, 0.98, 1]) * (len(data) - 1)).astype(int)
    chosen, prepare = (
        np.argsort(-confidence)[np.unique(places)],
        Preprocessing.of(classifier.config),
    )
    shown = [prepare(data.load(i), int(data.rows[i])) for i in chosen]
    path = posterior(classifier, encode(classifier, to_pixels(shown)), trajectory=True)
    assert path.trajectory is not None
    probs = path.trajectory.cpu().numpy()
    figure = plots.trajectories(shown, data.labels[chosen], path.times, probs, classifier.classes)
    return Part(
        "Class probabilities over diffusion time",
        "From a confident image to the least confident one. The true class is drawn thick."
        + " The classes are not yet balanced here." * (classifier.shares is not None),
        png=to_png(figure),
    )
