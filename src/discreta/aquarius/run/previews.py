"""What a run shows of itself at each evaluation: a grid of samples, clip_ratio, the report."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from discreta.aquarius.config import EvaluationSection
from discreta.aquarius.evaluation.metrics import saturation
from discreta.aquarius.evaluation.report import write_preview, write_run_report
from discreta.aquarius.evaluation.scoring import ClipTest, generate
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.data.captioned import Captioned
from discreta.training.task import Row


class Previews:
    """Its prompts are encoded at once, so that training need not hold the text encoder."""

    def __init__(
        self,
        pipeline: AquariusPipeline,
        prompts: list[str],
        validation: Captioned,
        settings: EvaluationSection,
        folder: Path,
    ) -> None:
        self.pipeline, self.prompts, self.folder = pipeline, prompts, folder
        self.clip: ClipTest | None = None
        if settings.track_clip:
            self.clip = ClipTest(pipeline, validation, settings.clip_model, settings.clip_captions)
        self.encoded = pipeline.encode_prompt(prompts, warn_of_losses=False)

    def __call__(self, model: nn.Module, step: int, row: Row, history: Sequence[Row]) -> Row:
        """Write the grid and the report; return `row` with what the samples add to it."""
        pipeline = copy.copy(self.pipeline)  # a model that is kept would keep its checkpoint open
        pipeline.unet = model
        images = generate(pipeline, self.encoded)
        write_preview(self.folder, step, images, self.prompts)
        if self.clip:
            row = row | self.clip(pipeline)[0]
        key = "clip_ratio" if self.clip else "val_loss"
        rows = [*(past for past in history if key in past), {"step": step, **row}]
        row = row | saturation([r["step"] for r in rows], [r[key] for r in rows])
        write_run_report(self.folder, [*history, {"step": step, **row}])
        return row
