"""DiDiCM's HTML report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from discreta.data.labelled import Labelled
from discreta.didicm.data.preprocessing import Preprocessing, to_pixels
from discreta.didicm.evaluation import plots
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.networks.conditioning import ConditionedHead, ScoreNetwork
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import encode, posterior
from discreta.report import Part, plotting, to_png, write_png, write_report

# The images, CP's step counts and CL's particle counts of the plot of accuracy against cost.
_CHEAP_CURVES = (256, (1, 2, 4, 8, 16), (1, 4, 16))
_COSTLY_CURVES = (64, (1, 2, 4, 8), (1, 4))


def write_evaluation(
    folder: Path,
    classifier: Classifier,
    data: Labelled,
    outcomes: Outcomes,
    metrics: Mapping[str, Any],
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
        if isinstance(classifier.network, ScoreNetwork):
            parts += _diffusion(classifier, data, outcomes.confidence)
            write_png(folder / "trajectories.png", parts[-1].png)
    rows = [
        [entry["class"], entry["count"], _percent(entry["recall"]), _percent(entry["precision"])]
        for entry in metrics["per_class"]
    ]
    parts.append(Part("Classes", table=[["class", "images", "recall", "precision"], *rows]))
    model = classifier.config.model
    write_report(folder / "report.html", f"{model.backbone}, {model.objective}", parts)


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def _summary(metrics: Mapping[str, Any]) -> Part:
    text = f"{metrics['count']:,} images ({metrics['split']}); weights of step {metrics['step']:,}."
    if sets := metrics["sets"]:
        text += (
            f" Prediction sets for {sets['target']:.0%} hold the true class of "
            f"{sets['coverage']:.1%} of them, with {sets['mean_size']:.2f} classes on average."
        )
    versions = {"as sampled": metrics["uncalibrated"]}
    if metrics["temperature"] != 1:
        versions[f"at temperature {metrics['temperature']:.2f}"] = metrics
    rows = [
        [name, f"{m['top1']:.2%}", f"{m['top5']:.2%}"]
        + [f"{m[key]:.3f}" for key in ("nll", "brier", "ece")]
        for name, m in versions.items()
    ]
    return Part("Results", text, [["", "top-1", "top-5", "NLL", "Brier", "ECE"], *rows])


def _diffusion(classifier: Classifier, data: Labelled, confidence: np.ndarray) -> list[Part]:
    # Every query of a network that is conditioned throughout is a whole pass.
    cheap = isinstance(classifier.network, ConditionedHead)
    count, steps, particles = _CHEAP_CURVES if cheap else _COSTLY_CURVES
    picked = np.random.default_rng(0).permutation(len(data))[:count]
    data = data.subset(picked)
    prepare = Preprocessing.of(classifier.config)
    pictures = [prepare(data.load(i), int(data.rows[i])) for i in range(len(data))]
    features = [encode(classifier, pixels) for pixels in to_pixels(pictures).split(32)]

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
    by_confidence = np.argsort(-confidence[picked])
    places = (np.array([0.1, 0.6, 0.9, 0.95, 0.98, 1]) * (len(data) - 1)).astype(int)
    chosen = by_confidence[np.unique(places)]
    shown = [pictures[i] for i in chosen]
    path = posterior(classifier, encode(classifier, to_pixels(shown)), trajectory=True)
    assert path.trajectory is not None
    probs = path.trajectory.cpu().numpy()
    figure = plots.trajectories(shown, data.labels[chosen], path.times, probs, classifier.classes)
    return [
        Part(
            "Accuracy against cost",
            f"On {len(data)} of the images, with the {classifier.config.sampler.solver} solver.",
            png=to_png(plots.accuracy_by_cost(curves)),
        ),
        Part(
            "Class probabilities over diffusion time",
            "From a confident image to the least confident one. The true class is drawn thick.",
            png=to_png(figure),
        ),
    ]
