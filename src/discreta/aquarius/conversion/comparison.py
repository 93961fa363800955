"""The report of a conversion: each stage's pictures from the same noise, its size and its speed."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from discreta.aquarius.config import Config
from discreta.aquarius.evaluation.report import write_results
from discreta.aquarius.evaluation.scoring import generate
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.storage.model_file import find_model_file
from discreta.devices import fastest_dtype, resolve_device
from discreta.report import Part, new_figure, plotting, to_png, write_png
from discreta.training.logs import read_rows

REPORT_FILES = ("report.html", "metrics.json", "samples.png", "comparison.png")


def psnr(images: Sequence[Image.Image], references: Sequence[Image.Image]) -> float:
    """Return the peak signal-to-noise ratio in dB, of the mean squared error over all images."""
    error = np.square(np.array(images, float) - np.array(references)).mean()
    return float(10 * np.log10(255**2 / max(error, 1e-5)))


def write_comparison(
    run: Path, models: Mapping[str, Path], prompts: Sequence[str], config: Config
) -> None:
    """`models` are the teacher first, and the result last."""
    device, sampling = resolve_device(config.device), config.sampling
    options = {"solver": sampling.solver, "guidance_scale": sampling.guidance_scale}
    pictures: dict[str, list[Image.Image]] = {}
    metrics: dict[str, Any] = {}
    rows: list[list[str]] = [["", "backend", "file, MB", "seconds a picture", "PSNR, dB"]]
    for name, path in models.items():
        is_teacher = not pictures
        backend = "dense" if is_teacher else config.evaluation.backend
        dtype = fastest_dtype(device) if is_teacher else None
        pipeline = AquariusPipeline.from_pretrained(path, backend, device=device, dtype=dtype)
        encoded = pipeline.encode_prompt(prompts, warn_of_losses=False)
        generate(pipeline, encoded[:2], **options, num_inference_steps=1)  # to warm up
        start = time.perf_counter()
        pictures[name] = generate(pipeline, encoded, **options, num_inference_steps=sampling.steps)
        seconds, size = (
            (time.perf_counter() - start) / len(prompts),
            find_model_file(path).stat().st_size,
        )
        near = None if is_teacher else psnr(pictures[name], next(iter(pictures.values())))
        kind = f"{pipeline.unet.backend}, {str(pipeline.dtype).removeprefix('torch.')}"
        rows.append(
            [name, kind, f"{size / 1e6:.2f}", f"{seconds:.3g}", f"{near:.1f}" if near else ""]
        )
        metrics |= {"backend": pipeline.unet.backend, "file_bytes": size}
        metrics |= {f"{name}_bytes": size, f"{name}_seconds": seconds}
        metrics |= {f"{name}_psnr": near} if near else {}
    history, picture = read_rows(run), _side_by_side(pictures)
    write_png(run / "report" / "comparison.png", picture)
    text = (
        f"Each column starts from the same noise, and takes {sampling.steps} steps. PSNR is the "
        "peak signal-to-noise ratio against the teacher's pictures; higher is nearer."
    )
    last = {key: history[-1][key] for key in ("step", "val_loss")} if history else {"step": 0}
    parts = [Part("Beside the teacher", text, rows, picture)]
    write_results(run / "report", pictures[name], prompts, history, last | metrics, None, parts)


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
