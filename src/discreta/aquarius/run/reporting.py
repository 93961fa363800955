"""The end of a run: samples from the packed model, their scores, and the report."""

from pathlib import Path
from typing import Any

from PIL.Image import Image

from discreta.aquarius.config import Config
from discreta.aquarius.data.splits import Splits
from discreta.aquarius.evaluation.copying import find_neighbours
from discreta.aquarius.evaluation.judges import LabelJudge
from discreta.aquarius.evaluation.report import write_results
from discreta.aquarius.evaluation.scoring import generate, grid_prompts, prompt_agreement
from discreta.aquarius.evaluation.seen import inherited, without_seen
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.storage.model_file import FILE_NAME
from discreta.errors import DiscretaError
from discreta.training.logs import read_rows
from discreta.training.supplied import ModuleSource, module_to_load

_FROM_THE_LOG = (
    *("step", "val_loss", "val_count"),
    *("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_count"),
)


def final_backend(config: Config) -> str:
    return "dense" if config.model.mode == "float" else config.evaluation.backend


def sample_and_report(
    run: Path, config: Config, splits: Splits, network: ModuleSource | None
) -> None:
    module = None if network is None else module_to_load("network", network, {})
    pipeline = AquariusPipeline.from_pretrained(
        run, final_backend(config), device=config.device, network=module
    )
    history = read_rows(run)
    metrics: dict[str, Any] = {
        **{key: value for row in history for key, value in row.items() if key in _FROM_THE_LOG},
        "backend": pipeline.unet.backend,
        "file_bytes": (run / "model" / FILE_NAME).stat().st_size,
    }
    try:
        splits = without_seen(splits, inherited(run, read_data=False))
    except DiscretaError:  # an earlier model has learned from every held-out image
        metrics["held_out"] = False
    prompts = grid_prompts(config.evaluation, config.data, splits)
    images: list[Image] = []
    if splits.labelled and len(splits.labelled[0].classes) > 1:
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device, crop=config.data.crop)
        measured, judged = prompt_agreement(
            pipeline, judge, held_out, config.data, config.evaluation.count
        )
        metrics |= {"split": splits.final_name, **measured}
        images = [] if config.evaluation.prompts else judged[: len(prompts)]  # the grid's own
    if len(images) < len(prompts):
        images = generate(pipeline, pipeline.encode_prompt(prompts, warn_of_losses=False))
    neighbours = find_neighbours(images, splits.train, splits.final, crop=config.data.crop)
    write_results(run / "report", images, prompts, history, metrics, neighbours)
