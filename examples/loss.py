"""Add a focal term to the score entropy, so that hard images count for more at every noise.

The normalised scores estimate q, the noisy label's distribution. The term is their divergence
from it, scaled up where they are far from it, as in the focal loss (Lin et al., 2017).
"""

import sys

from torch import Tensor

from discreta import didicm

FOCUS = 2.0


def focal_score_entropy(log_score: Tensor, noised: didicm.Noised) -> Tensor:
    log_estimate = log_score.log_softmax(1)
    divergence = (noised.q * (noised.q.log() - log_estimate)).sum(1)
    distance = (noised.q - log_estimate.exp()).abs().sum(1) / 2
    return noised.score_entropy(log_score) + distance**FOCUS * divergence


if __name__ == "__main__":
    config = didicm.Config(output_dir="runs/loss")
    run = didicm.train(config, overrides=sys.argv[1:], loss=focal_score_entropy)
    print(f"top-1 {run.metrics['top1']:.1%}, NLL {run.metrics['nll']:.3f}")
