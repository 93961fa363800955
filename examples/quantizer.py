"""Train the demo with the quantizer of Ternary Weight Networks (Li et al., 2016)."""

import sys

from torch import Tensor

from discreta import aquarius


def ternary_weight_networks(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes [G, group size] and scales [G] for weights [G, group size].

    Weights under 0.7 times their group's mean size become zero. The scale is the mean size of the
    others, which is the least-squares scale for those codes.
    """
    sizes = groups.abs()
    is_kept = sizes > 0.7 * sizes.mean(1, keepdim=True)
    scales = (sizes * is_kept).sum(1) / is_kept.sum(1).clamp_min(1)
    return groups.sign() * is_kept, scales


if __name__ == "__main__":
    config = {"output_dir": "runs/example-quantizer"}
    run = aquarius.train(config, overrides=sys.argv[1:], quantizer=ternary_weight_networks)

    # The packed model holds the codes and scales, so drawing needs no quantizer.
    pipeline = aquarius.AquariusPipeline.from_pretrained(run)
    pipeline("a red seven").images[0].save(run / "seven.png")
    print(run / "seven.png")
