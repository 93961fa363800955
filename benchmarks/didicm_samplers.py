"""The samplers' own arithmetic: CP against the paper's dense form, and memory as K grows."""

import torch
from harness import added_peak_mb, hardware, in_new_process, interleaved, print_table
from torch import Tensor

from discreta import didicm

IMAGES, STEPS = 128, 8


def dense_cp(log_scores: Tensor) -> Tensor:
    """Run the Euler steps with the K x K matrix q·(1/q)ᵀ of each image, as in eq. 7 and 8."""
    classes, schedule = log_scores.shape[1], didicm.LogLinearSchedule()
    p = torch.full_like(log_scores, 1 / classes)
    for t in torch.linspace(1, 1e-5, STEPS):
        q = log_scores.scatter(1, p.argmin(1, keepdim=True), 0.0).softmax(1)
        rates = q[:, :, None] / q[:, None, :]
        rates.diagonal(0, 1, 2).sub_(rates.sum(1))
        p = p + schedule.rate(t) * (1 - 1e-5) / STEPS / classes * (rates @ p[:, :, None])[..., 0]
        p = p.clamp(0, 1) / p.clamp(0, 1).sum(1, keepdim=True)
    return p


def peak_mb(sampler: str, classes: int) -> float:
    sample, row = getattr(didicm, f"sample_{sampler}"), torch.randn(1, classes)
    sample(lambda rows, *_: torch.zeros(len(rows), 10), IMAGES, 10)  # pages in torch's own code
    return added_peak_mb(
        lambda: sample(lambda rows, *_: row.expand(len(rows), -1), IMAGES, classes, STEPS),
        torch.device("cpu"),
    )


def main() -> None:
    print(hardware(torch.device("cpu")))
    scores = torch.randn(IMAGES, 1000)
    contestants = {
        "dense form": lambda: dense_cp(scores),
        "CP, Euler": lambda: didicm.sample_cp(lambda *_: scores, IMAGES, 1000, STEPS, "euler"),
        "CP, exact": lambda: didicm.sample_cp(lambda *_: scores, IMAGES, 1000, STEPS, "exact"),
    }
    times = interleaved(contestants, rounds=5)
    rows = (
        [name, f"{t * 1e3:,.1f}", f"{times['dense form'] / t:,.0f}"] for name, t in times.items()
    )
    print_table(["128 images, 1,000 classes, 8 steps", "ms", "speed-up"], rows)
    rows = (
        [f"{k:,}", *(f"{in_new_process(peak_mb, name, k):,.0f}" for name in ("cp", "cl"))]
        for k in (1_000, 10_000, 100_000)
    )
    print_table(["classes", "CP's peak, MB", "CL's peak, MB"], rows)


if __name__ == "__main__":
    main()
