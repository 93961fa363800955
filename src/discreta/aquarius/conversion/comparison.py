"""The report of a conversion: each stage's pictures from the same noise, its size and its speed."""

import gc
import time
from collections.abc import Mapping, Sequence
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
REPORT_FILES = ("report.html", "metrics.json", "samples.png", "comparison.png")


def psnr(images: Sequence[Image.Image], references: Sequence[Image.Image]) -> float:
    """Return the peak signal-to-noise ratio in dB, of the mean squared error over all images."""
    error = np.square(np.array(images, float) - np.array(references)).mean()
    return float(10 * np.log10(255**2 / max(error, 1e-5)))


def write_comparison(target: Target, has_trained: bool) -> None:
    """Draw from noises that no stage has seen, with one model in memory at a time."""
    run, prompts = target.run, _prompts(target)
    steps, guidance = target.sampling()
    size = target.stages.results.get("batch", 1)
    pictures: dict[str, list[Image.Image]] = {}
    metrics: dict[str, Any] = {"count": len(prompts)}
    rows: list[list[str]] = [["", "backend", "file, MB", "seconds a picture", "PSNR, dB"]]
    for name in ["teacher", "rounded", "student"][: 2 + has_trained]:
        gc.collect()  # the trainer's parts refer to each other, and so do a pipeline's
        model = target.open(name)
        model.draw(prompts[:1], 0, steps, guidance)  # to warm up
        start = time.perf_counter()
        pictures[name] = [
            picture
            for first in progress(range(0, len(prompts), size), f"comparing the {name} model")
            for picture in model.draw(prompts[first : first + size], first, steps, guidance)
        ]
        seconds = (time.perf_counter() - start) / len(prompts)
        near = None if name == "teacher" else psnr(pictures[name], pictures["teacher"])
        backend = getattr(model.denoiser, "backend", "dense")
        kind = f"{backend}, {str(model.denoiser.dtype).removeprefix('torch.')}"
        cells = f"{model.file_bytes / 1e6:.2f}", f"{seconds:.3g}", f"{near:.1f}" if near else ""
        rows.append([name, kind, *cells])
        metrics |= {"backend": backend, "file_bytes": model.file_bytes}
        metrics |= {f"{name}_bytes": model.file_bytes, f"{name}_seconds": seconds}
        metrics |= {f"{name}_psnr": near} if near else {}
        del model
    teacher = pictures["teacher"]
    metrics["unrelated_psnr"] = psnr(teacher, teacher[1:] + teacher[:1])
    history = read_rows(run)
    last = {key: history[-1][key] for key in ("step", "val_loss")} if history else {"step": 0}
    metrics = last | metrics
    metrics |= verdict(metrics, read_record(run)["config"]["train"]["batch_size"] if history else 0)
    picture = _side_by_side({name: drawn[:_SHOWN] for name, drawn in pictures.items()})
    write_png(run / "report" / "comparison.png", picture)
    text = (
        f"Each column starts from the same noise, and takes {steps} steps. PSNR is the "
        "peak signal-to-noise ratio against the teacher's pictures; higher is nearer."
    )
    parts = [Part("Beside the teacher", text, rows, picture)]
    shown = max(_SHOWN, len(target.stages.config.evaluation.prompts))
    images = pictures[name][:shown]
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
