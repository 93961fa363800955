"""Each stage's pictures from the same noises: the choice of the result, and the report."""

import gc
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
from PIL import Image

from discreta.aquarius.conversion.target import Target
from discreta.aquarius.conversion.verdict import verdict
from discreta.aquarius.evaluation.report import write_results
from discreta.console import progress
from discreta.report import Part, new_figure, plotting, to_png, write_png
from discreta.training.logs import read_rows
from discreta.training.run_folder import read_record

_SHOWN = 8
_FEWEST_TRIALS = 8
_FIRST_TRIAL_SEED = 2**30  # far from the report's seeds, and below the teacher's
REPORT_FILES = ("report.html", "metrics.json", "samples.png", "comparison.png")


def psnr(images: Sequence[Image.Image], references: Sequence[Image.Image]) -> float:
    """Return the peak signal-to-noise ratio in dB, of the mean squared error over all images."""
    error = np.square(np.array(images, float) - np.array(references)).mean()
    return float(10 * np.log10(255**2 / max(error, 1e-5)))


@dataclass(frozen=True)
class Drawn:
    """What one stage's model gave."""

    pictures: list[Image.Image]
    trials: list[Image.Image]
    """From other noises than the report's, so that the choice does not flatter its figures."""
    seconds: float
    file_bytes: int
    backend: str
    dtype: str


def draw_stages(target: Target, has_trained: bool, chooses: bool) -> dict[str, Drawn]:
    names = ["teacher", "rounded", "student"] if has_trained else ["teacher", "rounded"]
    return {name: _draw(target, name, chooses) for name in names}


def _draw(target: Target, name: str, with_trials: bool) -> Drawn:
    """Draw from noises that no stage has seen. One model is in memory at a time."""
    gc.collect()  # the trainer's parts refer to each other, and so do a pipeline's
    model, prompts = target.open(name), _prompts(target)
    sampling = target.sampling()
    size = target.stages.results.get("batch", 1)

    def pictures(prompts: Sequence[str], seed: int, purpose: str) -> list[Image.Image]:
        starts = progress(range(0, len(prompts), size), f"{purpose} the {name} model")
        batches = (model.draw(prompts[i : i + size], seed + i, *sampling) for i in starts)
        return [picture for batch in batches for picture in batch]

    tried = list(islice(cycle(prompts), max(_FEWEST_TRIALS, len(prompts))))
    trials = pictures(tried, _FIRST_TRIAL_SEED, "trying") if with_trials else []
    if not trials:
        model.draw(prompts[:1], 0, *sampling)  # to warm up
    start = time.perf_counter()
    shown = pictures(prompts, 0, "comparing")
    seconds = (time.perf_counter() - start) / len(prompts)
    backend = getattr(model.denoiser, "backend", "dense")
    dtype = str(model.denoiser.dtype).removeprefix("torch.")
    return Drawn(shown, trials, seconds, model.file_bytes, backend, dtype)


def nearer_stage(drawn: Mapping[str, Drawn]) -> str:
    """Return "student" or "rounded". Each picture counts alike, or one that tips would decide."""

    def nearness(name: str) -> float:
        pairs = zip(drawn[name].trials, drawn["teacher"].trials, strict=True)
        return statistics.fmean(psnr([own], [wanted]) for own, wanted in pairs)

    return max(("student", "rounded"), key=nearness)


def write_comparison(target: Target, drawn: Mapping[str, Drawn], kept: str) -> None:
    run, prompts = target.run, _prompts(target)
    steps, _ = target.sampling()
    pictures = {name: stage.pictures for name, stage in drawn.items()}
    teacher = pictures["teacher"]
    metrics: dict[str, Any] = {"count": len(prompts), "kept": kept}
    metrics |= {"backend": drawn[kept].backend, "file_bytes": drawn[kept].file_bytes}
    rows = [["", "backend", "file, MB", "seconds a picture", "PSNR, dB"]]
    for name, stage in drawn.items():
        near = None if name == "teacher" else psnr(stage.pictures, teacher)
        cells = [f"{stage.file_bytes / 1e6:.2f}", f"{stage.seconds:.3g}"]
        cells.append(f"{near:.1f}" if near else "")
        rows.append([name, f"{stage.backend}, {stage.dtype}", *cells])
        metrics |= {f"{name}_bytes": stage.file_bytes, f"{name}_seconds": stage.seconds}
        metrics |= {f"{name}_psnr": near} if near else {}
    metrics["unrelated_psnr"] = psnr(teacher, teacher[1:] + teacher[:1])
    history = read_rows(run)
    last = {key: history[-1][key] for key in ("step", "val_loss")} if history else {"step": 0}
    metrics = last | metrics
    metrics |= verdict(metrics, read_record(run)["config"]["train"]["batch_size"] if history else 0)
    picture = _side_by_side({name: own[:_SHOWN] for name, own in pictures.items()})
    write_png(run / "report" / "comparison.png", picture)
    text = (
        f"Each column starts from the same noise, and takes {steps} steps. PSNR is the "
        "peak signal-to-noise ratio against the teacher's pictures; higher is nearer."
    )
    parts = [Part("Beside the teacher", text, rows, picture)]
    shown = max(_SHOWN, len(target.stages.config.evaluation.prompts))
    images = pictures[kept][:shown]
    write_results(run / "report", images, prompts[:shown], history, metrics, None, parts)


def _prompts(target: Target) -> list[str]:
    settings = target.stages.config.evaluation
    prompts = settings.prompts or target.shown_prompts()
    count = len(settings.prompts) or _SHOWN
    if "count" in settings.model_fields_set:
        count = settings.count
    return list(islice(cycle(prompts), max(2, count)))


def _side_by_side(pictures: Mapping[str, Sequence[Image.Image]]) -> bytes:
    first = next(iter(pictures.values()))
    with plotting():
        figure = new_figure(0.3 + 1.15 * len(first), 1.25 * len(pictures))
        for index, (name, images) in enumerate(pictures.items(), 1):
            axes = figure.add_subplot(len(pictures), 1, index)
            sharp = "nearest" if max(first[0].size) <= 64 else None
            axes.imshow(np.concatenate(np.array(images), 1), interpolation=sharp)
            axes.set(ylabel=name, xticks=[], yticks=[], frame_on=False)
        return to_png(figure)
