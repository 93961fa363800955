"""`DiDiCMClassifier` on people's wrong labels and on few images, given features of CIFAR-10.

python benchmarks/didicm_labels.py people | few | corrections | novelty FILE.npz

It needs `pip install cleanlab`. The file has `features` with their `true` labels, the `majority`,
`one_person` and `worst` labels of CIFAR-10N (Wei et al., 2022) for the same images, and
`test_features` with `test_labels`.
"""

import argparse
from collections.abc import Mapping

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from harness import hardware, print_table
from photo_sets import unseen_class, with_wrong_labels
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from discreta.didicm import DiDiCMClassifier
from discreta.didicm.probe.fitting import fit_probe

SEEDS = (0, 1, 2)
IMAGES = 2000
DECIDED = 100
PEOPLE = ("majority", "one_person", "worst")
STRENGTHS = (1e-3, 3e-3, 1e-2)  # logistic regression's C
SHOTS = {
    "1 in each class": [1] * 10,
    "2 in each class": [2] * 10,
    "5 in each class": [5] * 10,
    "50 in five classes, 1 or 2 in five": [50] * 5 + [1, 1, 2, 2, 2],
}
Arrays = Mapping[str, np.ndarray]


def drawn(data: Arrays, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(len(data["true"]))[:IMAGES]


def against_cleanlab(data: Arrays, labels: str, seed: int) -> list[float]:
    rows = drawn(data, seed)
    scaler = StandardScaler()
    x = scaler.fit_transform(data["features"][rows].astype(np.float32))
    test = scaler.transform(data["test_features"].astype(np.float32)), data["test_labels"]
    truth = data["true"][rows].astype(int)
    if labels in data:
        given = data[labels][rows]
    else:
        given = with_wrong_labels(truth, 0.15, "uniform", x, seed)
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    held = {
        c: cross_val_predict(LogisticRegression(C=c), x, given, cv=folds, method="predict_proba")
        for c in STRENGTHS
    }
    strength = min(held, key=lambda c: log_loss(given, held[c]))
    theirs = find_label_issues(given, held[strength], n_jobs=1)
    cleaned = LogisticRegression(C=strength).fit(x[~theirs], given[~theirs])
    ours = DiDiCMClassifier(random_state=seed).fit(x, given)
    listed = np.isin(np.arange(len(x)), ours.suspects_)
    wrong = given != truth
    return [
        *(mask.mean() for mask in (wrong, listed, theirs)),
        *(f1_score(wrong, mask, zero_division=0) for mask in (listed, theirs)),
        *(model.score(*test) for model in (ours, cleaned)),
    ]


def people(data: Arrays) -> None:
    def row(labels: str) -> list[str]:
        runs = np.array([against_cleanlab(data, labels, seed) for seed in SEEDS])
        each = ", ".join(f"{share:.3f}" for share in runs[:, 1])
        return [labels, *(f"{mean:.3f}" for mean in runs.mean(0)), each]

    header = ["Labels", "Wrong", "Estimated and listed", "Cleanlab lists", "F1", "Cleanlab's"]
    print_table(
        [*header, "Accuracy", "Cleanlab's", "Estimate by seed"],
        map(row, [*PEOPLE, "15% at random", "true"]),
    )


def decided(data: Arrays, labels: str, seed: int) -> list[float]:
    """Put the first suspects right from the true labels, and then as many random images."""
    rows = drawn(data, seed)
    x = torch.from_numpy(data["features"][rows]).float()
    test = torch.from_numpy(data["test_features"]).float()
    truth = torch.from_numpy(data["true"][rows]).long()
    given = torch.from_numpy(data[labels][rows]).long()

    def fitted(chosen: torch.Tensor) -> tuple[torch.Tensor, list[float]]:
        is_chosen = torch.isin(torch.arange(IMAGES), chosen)
        now = torch.where(is_chosen, truth, given)
        earlier = torch.where(is_chosen, given, -1)
        probe = fit_probe(x, now, 10, np.random.default_rng(seed), earlier=earlier)
        predicted = (test @ probe.weight.T + probe.bias - probe.shares.log()).argmax(1).numpy()
        accuracy = 100 * (predicted == data["test_labels"]).mean()
        return probe.review.suspects, [int((now != truth).sum()), probe.review.estimate, accuracy]

    suspects, before = fitted(torch.empty(0))
    at_random = torch.from_numpy(np.random.default_rng([seed, 2]).permutation(IMAGES))
    return before + fitted(suspects[:DECIDED])[1] + fitted(at_random[:DECIDED])[1]


def corrections(data: Arrays) -> None:
    def row(labels: str) -> list[str]:
        means = np.mean([decided(data, labels, seed) for seed in SEEDS], 0)
        return [labels, *(f"{mean:.1f}" for mean in means)]

    stages = ("Before", f"{DECIDED} suspects", f"{DECIDED} at random")
    figures = ("wrong", "estimated", "accuracy")
    print_table(["Labels", *(f"{s}: {f}" for s in stages for f in figures)], map(row, PEOPLE))


def novelty(data: Arrays) -> None:
    def row(seed: int) -> list[object]:
        rows = drawn(data, seed)
        x = torch.from_numpy(data["features"][rows]).float()
        test = torch.from_numpy(data["test_features"]).float()
        found = unseen_class(x, data["true"][rows], test, data["test_labels"])
        return [seed, *(f"{auroc:.3f}" for auroc in found)]

    print_table(["Seed", "AUROC, unseen class", "By nearest neighbours"], map(row, SEEDS))


def few(data: Arrays) -> None:
    """Logistic regression gets the C that is best on the test images, since none can choose it."""

    def scores(counts: list[int], seed: int) -> list[float]:
        generator = np.random.default_rng(seed)
        rows = [
            row
            for label, count in enumerate(generator.permutation(counts))
            for row in generator.permutation(np.flatnonzero(data["true"] == label))[:count]
        ]
        scaler = StandardScaler()
        x = scaler.fit_transform(data["features"][rows].astype(np.float32))
        test = scaler.transform(data["test_features"].astype(np.float32)), data["test_labels"]
        models = [LogisticRegression(C=c, class_weight="balanced") for c in (3e-3, 0.05, 1)]
        return [m.fit(x, data["true"][rows]).score(*test) for m in (DiDiCMClassifier(), *models)]

    def row(name: str) -> list[str]:
        ours, *others = 100 * np.array([scores(SHOTS[name], seed) for seed in range(8)]).T
        theirs = max(others, key=np.mean)
        return [name, f"{ours.mean():.1f}", f"{theirs.mean():.1f}", f"{(ours - theirs).min():+.1f}"]

    print_table(["Images", "Accuracy", "Logistic", "Least lead in 8 draws"], map(row, SHOTS))


if __name__ == "__main__":
    parts = {"people": people, "few": few, "corrections": corrections, "novelty": novelty}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("file")
    arguments = parser.parse_args()
    print(hardware(torch.device("cpu")))
    for part in arguments.parts:
        parts[part](dict(np.load(arguments.file)))
