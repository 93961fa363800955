"""Noise a label mostly towards the classes that look like it, and not towards all alike.

The network then spends more of its training on telling a 4 from a 9.
"""

import sys

import torch

from discreta import didicm

LOOK_ALIKE = [("1", "7"), ("3", "5"), ("3", "8"), ("4", "9"), ("5", "6")]


def look_alike_rates(classes: list[str]) -> torch.Tensor:
    """Return the matrix whose entry [i, j] is the rate from class j to class i."""
    rates = torch.full((len(classes), len(classes)), 1 / len(classes))
    for pair in LOOK_ALIKE:
        i, j = map(classes.index, pair)
        rates[i, j] = rates[j, i] = 0.5
    return rates - rates.sum(0).diag()  # each column sums to 0


if __name__ == "__main__":
    config = didicm.Config(output_dir="runs/forward-process")
    run = didicm.train(config, overrides=sys.argv[1:], process=look_alike_rates)
    classifier = didicm.Classifier.load(run)  # the model's file holds the matrix
    four = torch.eye(10)[[classifier.classes.index("4")]]
    noised = didicm.forward_marginal(four, torch.tensor([0.5]), classifier.process)
    print(f"top-1 {run.metrics['top1']:.1%}; a noised 4 is {noised.round(decimals=2)}")
