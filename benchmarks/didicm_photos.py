"""The recipe `photos` against logistic regression and cleanlab, on messy data.

python benchmarks/didicm_photos.py contest | copies | time | finetune [KEY=VALUE ...]

The contest needs `pip install cleanlab`. The keys are given to the recipe `photos`.
"""

import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cleanlab.classification import CleanLearning
from harness import FASHION_MNIST, hardware, print_table, seconds
from photo_sets import SETS, PhotoSet, first_of_each, unseen_class, with_wrong_labels
from PIL import ImageOps
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from discreta.data.dataset import read_labelled
from discreta.data.digits import digits
from discreta.data.labelled import Labelled
from discreta.didicm import Classifier, Config
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.prediction.calibration import Calibration, class_weights, fit_temperature
from discreta.didicm.prediction.features import cached_features
from discreta.didicm.prediction.inference import classify, encoded, infer
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows

SEEDS = (0, 1, 2)
NOISES = [(0, "uniform"), (0.15, "uniform"), (0.4, "uniform"), (0.25, "similar")]
Scores = dict[str, Any]


def recipe(images: PhotoSet, arguments: Namespace, **keys: Any) -> Config:
    own = {"data.image_size": images.image_size, "data.cache_dir": arguments.cache, "device": "cpu"}
    return Config.load("photos", arguments.keys).updated({**own, **keys})


def backbone(config: Config, data: Labelled) -> Classifier:
    config = make_plan(config, {"train": data}).config
    network = build_network(config.model, len(data.classes), config.data.image_size)
    return Classifier(network.eval(), data.classes, config)


def scored(name: str, probs: np.ndarray, labels: np.ndarray) -> Scores:
    """Return the top-1 and the NLL, in which every class counts alike."""
    outcomes, weights = Outcomes.of(probs, labels), class_weights(labels)
    nll = np.average(-np.log(outcomes.true_probability.clip(1e-6)), weights=weights)
    return {name: 100 * outcomes.summary()["balanced_top1"], f"{name} NLL": nll}


def baselines(x: np.ndarray, given: np.ndarray, test: np.ndarray, seed: int) -> dict[str, Any]:
    """Return the test probabilities of tempered logistic regression, and of cleanlab around it."""
    scaler, folds = StandardScaler().fit(x), StratifiedKFold(5, shuffle=True, random_state=seed)
    x, test = scaler.transform(x), scaler.transform(test)
    common = {"class_weight": "balanced", "max_iter": 1000}

    def searched() -> LogisticRegressionCV:
        grid = np.logspace(-4.5, -0.5, 9)
        return LogisticRegressionCV(Cs=grid, cv=folds, scoring="balanced_accuracy", **common)

    plain = searched().fit(x, given)
    chosen = LogisticRegression(C=float(np.ravel(plain.C_)[0]), **common)
    held = cross_val_predict(chosen, x, given, cv=folds, method="predict_proba")
    calibration = Calibration(fit_temperature(held, given, class_weights(given)))
    cleaned = CleanLearning(searched(), seed=seed, find_label_issues_kwargs={"n_jobs": 1})
    cleaned.fit(x, given, pred_probs=held)
    return {
        "logistic": calibration.temper(plain.predict_proba(test)),
        "cleanlab": cleaned.predict_proba(test),
    }


def ours(
    config: Config, train: Labelled, truth: np.ndarray, test: Labelled, features: Any
) -> Scores:
    """Run the recipe, and score its probabilities, audit, sets and novelty."""
    with tempfile.TemporaryDirectory() as folder:
        run, _ = fit(config.updated({"output_dir": folder}), {"train": train})
        classifier, audit = Classifier.load(run, "cpu"), Audit.read(run)
    raw = classify(classifier, [features["test"]], len(test)).probs
    scores = scored(name := config.model.objective, classifier.calibration.temper(raw), test.labels)
    if name != "didicm":
        return scores
    rows, wrong = train.rows.tolist(), train.labels != truth
    paths = getattr(train.images, "path", lambda row: f"data/train/{row}")
    listed = np.isin([paths(row) for row in rows], [entry["path"] for entry in audit.suspects])
    known, foreign = (classifier.novelty_detector.novelty(features[k]) for k in ("test", "foreign"))

    def coverage(per_class: bool) -> tuple[np.ndarray, float]:
        """Return each class's coverage, and the sets' mean size."""
        sets = classifier.calibration.sets(raw, 0.9, per_class)
        covered = np.array([y in members for y, members in zip(test.labels, sets, strict=True)])
        by_class = np.bincount(test.labels, covered) / np.bincount(test.labels)
        return by_class, np.mean([len(members) for members in sets])

    # A threshold is an order statistic of the class's images, and the test is a second sample.
    error = np.sqrt(0.09 / (np.bincount(truth) + 2) + 0.09 / np.bincount(test.labels))
    return scores | {
        "listed": listed.mean(),
        "precision": wrong[listed].mean() if wrong.any() and listed.any() else np.nan,
        "recall": listed[wrong].mean() if wrong.any() else np.nan,
        **dict(zip(("coverage", "size"), coverage(per_class=True), strict=True)),
        "pooled": coverage(per_class=False)[0],
        "error": error,
        "auroc": auroc(known, foreign),
        "flagged": np.average(
            known > classifier.novelty_detector.threshold, 0, class_weights(test.labels)
        ),
    }


def auroc(known: np.ndarray, foreign: np.ndarray) -> float:
    return roc_auc_score([0] * len(known) + [1] * len(foreign), [*known, *foreign])


def contest(arguments: Namespace) -> None:
    sets, results = {name: make() for name, make in SETS.items()}, defaultdict(list)
    for name in arguments.sets:
        images = sets[name]
        # Clip art and stamps show the same things, so neither is foreign to the other.
        other = sets["Stamps" if name == "Fashion-MNIST" else "Fashion-MNIST"].test
        strangers = {"other": other, "digits": digits()["test"]}
        parts = {key: data.subset(first_of_each(data, 10)) for key, data in strangers.items()}
        parts |= {"pool": images.pool, "test": images.test}
        features = cached_features(backbone(recipe(images, arguments), images.pool), parts)
        features["foreign"] = torch.cat([features[key] for key in strangers])
        for (share, kind), seed in ((noise, seed) for noise in NOISES for seed in SEEDS):
            clean = images.pool.subset(places := images.draw(seed))
            x = features["pool"][places].numpy()
            train = replace(clean, labels=with_wrong_labels(clean.labels, share, kind, x, seed))
            scores: Scores = {}
            if not share:
                tested = features["test"], images.test.labels
                found = unseen_class(features["pool"][places], clean.labels, *tested)
                scores["unseen"], scores["neighbours"] = found
            if not arguments.alone:
                opponents = baselines(x, train.labels, features["test"].numpy(), seed)
                for method, probs in opponents.items():
                    scores |= scored(method, probs, images.test.labels)
            for objective in ["didicm"] if arguments.alone else ["didicm", "cross_entropy"]:
                config = recipe(images, arguments, seed=seed, **{"model.objective": objective})
                scores |= ours(config, train, clean.labels, images.test, features)
            results[name, f"{share:.0%}, {kind}" if share else "None"].append(scores)
    report(results)


def report(results: dict[tuple[str, str], list[Scores]]) -> None:
    def mean(runs: list[Scores], key: str, digits: int) -> str:
        value = np.mean([run.get(key, np.nan) for run in runs])
        return "" if np.isnan(value) else f"{value:.{digits}f}"

    def lead(runs: list[Scores], over: str) -> str:
        if over not in runs[0]:
            return ""
        gaps = [run["didicm"] - run[over] for run in runs]
        return f"{np.mean(gaps):+.1f} ± {np.std(gaps, ddof=1):.1f}"

    def coverage(runs: list[Scores]) -> list[str]:
        found, pooled, error = (
            np.concatenate([run[key] for run in runs]) for key in ("coverage", "pooled", "error")
        )
        return [
            f"{values.mean():.3f}, {values.min():.2f}, {(values < 0.9 - 2 * error).sum()}"
            for values in (found, pooled)
        ]

    methods = ("logistic", "cleanlab", "cross_entropy", "didicm")
    print_table(
        ["Data", "Wrong labels", *methods, *(f"Lead over {method}" for method in methods[:3])],
        (
            [*task, *(mean(runs, m, 1) for m in methods), *(lead(runs, m) for m in methods[:3])]
            for task, runs in results.items()
        ),
    )
    tempered = ("logistic NLL", "cross_entropy NLL", "didicm NLL")
    audit = ("listed", "precision", "recall")
    print_table(
        ["Data", "Wrong labels", *tempered, *audit],
        (
            [*task, *(mean(runs, key, 3) for key in (*tempered, *audit))]
            for task, runs in results.items()
        ),
    )
    sets = ["Coverage: mean, least, short by 2 errors", "Without per_class", "Set size"]
    novelty = ["AUROC, foreign", "AUROC, unseen class", "By nearest neighbours", "Flagged"]
    print_table(
        ["Data", "Wrong labels", *sets, *novelty],
        (
            [
                *task,
                *coverage(runs),
                mean(runs, "size", 1),
                *(mean(runs, key, 3) for key in ("auroc", "unseen", "neighbours", "flagged")),
            ]
            for task, runs in results.items()
        ),
    )


def copies(arguments: Namespace) -> None:
    """Store each stamp three times, and set what a run reports against photos that it lacks."""
    images = replace(SETS["Stamps"](), image_size=112)
    photos = [(d.load(i), d.labels[i]) for d in (images.pool, images.test) for i in range(len(d))]
    folds = StratifiedKFold(3, shuffle=True, random_state=0).split(photos, [y for _, y in photos])
    rows = []
    for kept, new in folds:
        with tempfile.TemporaryDirectory() as home:
            for i in kept:
                photo, label = photos[i]
                (folder := Path(home, "data", str(label))).mkdir(parents=True, exist_ok=True)
                photo.save(folder / f"{i}.png", compress_level=1)
                ImageOps.mirror(photo).save(folder / f"{i}-mirrored.png", compress_level=1)
                ImageOps.scale(photo, 0.6).save(folder / f"{i}-resized.jpg")
            places = {"data.path": Path(home, "data"), "output_dir": Path(home, "run")}
            run, splits = fit(recipe(images, arguments, **places))
            classifier, reported = Classifier.load(run, "cpu"), read_rows(run)[-1]["val_top1"]
        truth = np.array([photos[i][1] for i in new])
        probs = infer(classifier, [photos[i][0] for i in new]).probs
        members = classifier.calibration.members(probs, 0.9, per_class=True)
        counts = [len(kept), len(np.unique(splits.train.groups)), len(new)]
        covered = members[np.arange(len(new)), truth].mean()
        rows.append([*counts, reported, (probs.argmax(1) == truth).mean(), covered])
    print_table(
        ["Photos", "Groups found", "New photos", "Reported top-1", "On new photos", "Coverage"],
        ([f"{value:.3g}" for value in row] for row in [*rows, np.mean(rows, 0)]),
    )


def time_command(arguments: Namespace) -> None:
    """Time the whole command with an empty cache, against a warm pass over the same files.

    These images are the quickest to encode, and so they show the rest of the work the most.
    """
    images = SETS["Fashion-MNIST"]()
    data = images.pool.subset(images.draw(0))
    given = with_wrong_labels(data.labels, 0.15, "uniform", data.labels[:, None], 0)

    def timed(function: Callable[[], object]) -> np.ndarray:
        before = sum(os.times()[:4])
        return np.array([seconds(function), sum(os.times()[:4]) - before])

    with tempfile.TemporaryDirectory() as folder:
        for index, label in enumerate(given):
            (home := Path(folder, "data", data.classes[label])).mkdir(parents=True, exist_ok=True)
            data.load(index).save(home / f"{index}.png")
        files = read_labelled(Path(folder, "data")).splits["train"]
        model = backbone(recipe(images, arguments), files)
        list(encoded(model, files.subset(np.arange(40))))
        once = timed(lambda: sum(len(values) for _, values in encoded(model, files)))
        command = [sys.executable, "-m", "discreta", "didicm", "train", "--config", "photos"]
        command += ["data.path=data", f"data.image_size={images.image_size}", "data.cache_dir=kept"]
        first, second = (
            timed(lambda: subprocess.run(command, cwd=folder, check=True)) for _ in "12"
        )
    print_table(
        ["Seconds", "Encoding once", "The command", "Ratio", "The command again"],
        (
            [
                clock,
                f"{once[n]:.1f}",
                f"{first[n]:.1f}",
                f"{first[n] / once[n]:.2f}",
                f"{second[n]:.1f}",
            ]
            for n, clock in enumerate(["On the clock", "Of the CPU"])
        ),
    )


def finetune(arguments: Namespace) -> None:
    """Compare the recipe `finetune` with plain fine-tuning, on 50 Fashion-MNIST images a class."""
    test = SETS["Fashion-MNIST"]().test
    common = {"data.path": FASHION_MNIST, "data.ratio": 0.00834, "data.cache_dir": arguments.cache}
    plain = {"model.objective": "cross_entropy", "model.conditioning": "head"}

    def row(name: str, keys: dict[str, Any]) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            own = {**common, **keys, "output_dir": folder}
            classifier = Classifier.load(fit(Config.load("finetune").updated(own))[0])
        probs = classifier.calibration.temper(infer(classifier, test).probs)
        return [name, *(f"{v:.3f}" for v in scored(name, probs, test.labels).values())]

    models = {"finetune": {}, "Cross-entropy, from a random head": plain}
    print_table(["Model", "Top-1 %", "NLL"], (row(*model) for model in models.items()))


if __name__ == "__main__":
    parts = {"contest": contest, "copies": copies, "time": time_command, "finetune": finetune}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cache", help="the folder for the features")
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--alone", action="store_true", help="leave the contest's opponents out")
    arguments = parser.parse_intermixed_args()
    print(hardware(torch.device("cpu")))
    parts[arguments.part](arguments)
