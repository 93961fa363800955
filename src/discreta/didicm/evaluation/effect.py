"""What a user's corrections have done for the head's accuracy."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from discreta.didicm.data.splits import CROSS_VALIDATION, Splits
from discreta.didicm.evaluation.metrics import Outcomes
from discreta.didicm.probe.fitting import Probe
from discreta.didicm.probe.logits import FoldLogits, batch_rows


def effect_of(
    before: Probe, after: Probe, splits: Splits, features: Mapping[str, Tensor], balance: bool
) -> dict[str, Any]:
    """Judge two heads by the same images and labels: those of the final split, as corrected."""
    name = splits.final_name

    def figures(probe: Probe) -> dict[str, float]:
        logits = probe.out_of_fold
        if name != CROSS_VALIDATION:
            logits = FoldLogits.of(features[name], probe.weight, probe.bias)
        prior = probe.shares.log() if balance else 0
        outcomes = [
            Outcomes.of((logits[rows] - prior).softmax(1).numpy(), splits.final.labels[rows])
            for rows in batch_rows(*logits.shape)
        ]
        return Outcomes.join(outcomes).summary()

    return {"split": name, "before": figures(before), "after": figures(after)}
