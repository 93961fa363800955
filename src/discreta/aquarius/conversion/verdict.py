"""Whether a conversion's result can be used, and what its own figures say of a larger budget."""

import math
from collections.abc import Mapping
from typing import Any

_USABLE_DB = 10  # nearer to the teacher's picture than another of its pictures is
_LEAST_GAIN_DB = 0.3
_PUBLISHED_PICTURES = 20_000 * 256
_PUBLISHED = (
    "For scale, BitsFusion trained Stable Diffusion 1.5 to 2 bits in 20,000 steps of 256 pictures."
)


def verdict(metrics: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """Return the keys `usable` and `verdict`, for a comparison's figures."""
    near, unrelated = metrics[f"{metrics['kept']}_psnr"], metrics["unrelated_psnr"]
    missing = unrelated + _USABLE_DB - near
    text = (
        f"On {metrics['count']} new noises its pictures are at {near:.1f} dB from the teacher's, "
        f"where unrelated ones are at {unrelated:.1f}."
    )
    if missing > 0:
        text += f" It takes {near + missing:.1f} dB to count as the same pictures."
    if metrics["step"] and metrics["kept"] == "rounded":
        text += " The training did not bring it nearer, so it is the rounded model."
    if missing > 0:
        text += f" {_budget(metrics, missing, batch_size)}"
    return {"usable": missing <= 0, "verdict": text}


def _budget(metrics: Mapping[str, Any], missing: float, batch_size: int) -> str:
    if not (steps := metrics["step"]):
        return f"It has not trained: leave out train.steps=0. {_PUBLISHED}"
    gain = metrics["student_psnr"] - metrics["rounded_psnr"]
    text = f"Its {steps:,} steps of {batch_size} pictures gained {gain:.1f} dB"
    if gain >= _LEAST_GAIN_DB and metrics["kept"] == "student":
        doublings = missing / gain * math.log2(1 + steps)
        if doublings < math.log2(_PUBLISHED_PICTURES / (steps * batch_size)):
            needed = float(f"{steps * 2**doublings:.1e}")
            return (
                f"{text}. If each doubling gains as much as those so far, it needs about "
                f"train.steps={needed:.0f}, in a new --out with conversion.samples raised alike."
            )
    return (
        f"{text}, too little to tell what would be enough. Train far longer on more "
        f"conversion.samples, or keep more layers in 16 bits with conversion.max_mb. {_PUBLISHED}"
    )
