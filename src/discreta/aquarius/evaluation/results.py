"""The figures of `metrics.json` in words, for the report and the terminal alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from discreta.errors import first_few
from discreta.report import Result

Metrics = Mapping[str, Any]
_STAGES = {
    "teacher": "The pretrained model",
    "rounded": "The teacher with its weights rounded",
    "student": "The rounded model after training",
}


def results(metrics: Metrics) -> list[Result]:
    """Return each figure with what it means, which way is better, and what it rests on."""
    found = [*_agreement(metrics), *_inception(metrics), *_distances(metrics), *_stages(metrics)]
    if "val_loss" in metrics:
        images = f"{metrics['val_count']:,}" if "val_count" in metrics else "the"
        meaning = (
            f"The error in denoising {images} validation images, at step {metrics['step']:,}. "
            "Lower is better, between runs with the same data and loss."
        )
        found.append(Result("validation loss", f"{metrics['val_loss']:.4g}", meaning))
    return found


def copying_verdict(metrics: Metrics) -> str:
    copies = metrics["copies"]
    count = metrics["copies_count"]
    subject = f"{copies:,} of" if copies else "None of"
    verb = "look like copies" if copies > 1 else "looks like a copy"
    return (
        f"{subject} the {count:,} samples shown {verb} of any of "
        f"{metrics['copies_searched']:,} training images."
    )


def summary(metrics: Metrics) -> Iterator[str]:
    for result in results(metrics):
        yield f"{result.name}: {result.value}"
        yield f"  {result.meaning}"
    if "copies" in metrics:
        yield copying_verdict(metrics)


def _agreement(metrics: Metrics) -> Iterator[Result]:
    if "prompt_agreement" not in metrics:
        return
    yield Result(
        "prompt agreement",
        f"{metrics['prompt_agreement']:.1%}",
        f"The share of {metrics['count']:,} samples in which the judge, a small classifier of real "
        "images, sees the prompted class. Higher is better.",
    )
    if "unseen_count" in metrics:
        yield Result(
            "prompt agreement on unseen classes",
            f"{metrics['unseen_prompt_agreement']:.1%}",
            f"The same for the {metrics['unseen_count']:,} samples of classes that were kept out "
            f"of training: {first_few(metrics['unseen_classes'])}. Higher is better.",
        )
    yield Result(
        "the judge's accuracy",
        f"{metrics['judge_accuracy']:.1%}",
        f"How often it is right on {_real(metrics['judge_count'], metrics)}. Higher is better, "
        "and is the agreement to expect of a perfect model.",
    )


def _inception(metrics: Metrics) -> Iterator[Result]:
    if "fid" not in metrics:
        return
    counts = f"From {metrics['fid_count']:,} samples to {_real(metrics['fid_real_count'], metrics)}"
    caveat = ""
    if not metrics["fid_published_weights"]:
        caveat = " These are not Inception's published weights, so it compares with no paper's."
    yield Result(
        "FID",
        f"{metrics['fid']:.4g}",
        f"{counts}, by torch-fidelity. Lower is better, at equal counts: fewer images raise it, "
        f"and papers take 10,000 or more.{caveat}",
    )
    yield Result(
        "KID",
        f"{metrics['kid']:.4g} ± {metrics['kid_std']:.2g}",
        f"{counts}: the mean and standard deviation over random subsets of "
        f"{metrics['kid_subset_size']:,}. Lower is better, and 0 is as real.{caveat}",
    )


def _distances(metrics: Metrics) -> Iterator[Result]:
    if "frechet_distance" in metrics:
        yield Result(
            "the small judge's Fréchet distance (not FID)",
            f"{metrics['frechet_distance']:.3g}",
            f"From {metrics['count']:,} samples to {_real(metrics['judge_count'], metrics)}, in "
            "the small judge's features, so it is not FID. Lower is better, at equal counts.",
        )
    if "kernel_distance" in metrics:
        count = metrics["kernel_distance_count"]
        yield Result(
            "kernel distance",
            _with_interval(metrics, "kernel_distance", ".3g"),
            f"From {count:,} samples to {_real(count, metrics)}, in a pretrained model's features. "
            "Lower is better, and 0 is as real.",
        )
        yield Result(
            f"Fréchet distance in {metrics['feature_model']}",
            f"{metrics['feature_frechet_distance']:.4g}",
            f"From {count:,} samples to {_real(count, metrics)}, in that model's features and not "
            "Inception's. Lower is better, at equal counts.",
        )
    if "clip_ratio" in metrics:
        count = f"{metrics['clip_count']:,}" if "clip_count" in metrics else "the"
        yield Result(
            "CLIP ratio",
            _with_interval(metrics, "clip_ratio", ".3f"),
            f"How well {count} samples fit their held-out captions. Higher is better: real images "
            "get 1, and unrelated ones 0.",
        )


def _stages(metrics: Metrics) -> Iterator[Result]:
    if "verdict" in metrics:
        value = "near the teacher" if metrics["usable"] else "NOT USABLE"
        yield Result("the result", value, metrics["verdict"])
    for stage, meaning in _STAGES.items():
        if f"{stage}_bytes" not in metrics:
            continue
        value = f"{metrics[f'{stage}_bytes'] / 1e6:.2f} MB"
        value += f", {metrics[f'{stage}_seconds']:.3g} s a picture"
        if near := metrics.get(f"{stage}_psnr"):
            value += f", {near:.1f} dB PSNR against the teacher"
            meaning += ". A higher PSNR is nearer to the teacher's pictures from the same noise"
        yield Result(stage, value, f"{meaning}.")


def _real(count: int, metrics: Metrics) -> str:
    kind = "real" if metrics["split"] == "all" else f"real {metrics['split']}"
    unchecked = "" if metrics.get("held_out", True) else " that may have trained the model"
    return f"{count:,} {kind} images{unchecked}"


def _with_interval(metrics: Metrics, key: str, style: str) -> str:
    value, low, high = (format(metrics[f"{key}{end}"], style) for end in ("", "_low", "_high"))
    return f"{value} (95% interval {low} to {high})"
