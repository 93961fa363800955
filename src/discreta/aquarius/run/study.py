"""What a study needs to know of Aquarius."""

from collections.abc import Sequence

from discreta.aquarius.config import Config
from discreta.aquarius.run import workflow
from discreta.studies.cells import Parts
from discreta.studies.config import Column, Planned, StudyConfig
from discreta.studies.running import study_function
from discreta.versions import Stored

_CHECKPOINTS = {"last": "Last checkpoint, as packed"}
_COLUMNS = {
    "file_bytes": Column("File, MB", 1e-6, 2, is_plotted=True),
    "val_loss": Column("Validation loss", decimals=4, is_plotted=True),
    "prompt_agreement": Column("Prompt agreement %", 100, 1, is_plotted=True),
    "unseen_prompt_agreement": Column("On unseen classes %", 100, 1),
    "judge_accuracy": Column("Judge's accuracy %", 100, 1),
    "frechet_distance": Column("Fréchet distance (small judge, not FID)", 1, 2, is_plotted=True),
    "clip_ratio": Column("CLIP ratio", is_plotted=True),
    "copies": Column("Copies in the grid", decimals=1),
}


class Study(StudyConfig):
    recipes = "aquarius"
    run_config = Config
    train = workflow.train
    columns = _COLUMNS
    checkpoints = _CHECKPOINTS

    def plan(self, config: Config, parts: Parts) -> Planned:
        own = {name: part for name, part in parts.items() if name != "callbacks"}
        with workflow.planned(config, **own) as plan:
            return Planned(plan.config, plan.identity, plan.splits.final.fingerprint())

    def run(self, config: Config, parts: Parts) -> Stored:
        metrics = workflow.train(config, **parts).metrics
        return {"validation": -metrics["val_loss"], "last": metrics}

    def figure(self, metrics: Stored, column: str) -> float | None:
        return metrics.get(column)

    def legend(self, metrics: Sequence[Stored]) -> tuple[str, list[str]]:
        remark = "as in each run's report. Losses compare only at the same data and loss."
        if any("prompt_agreement" in own for own in metrics):
            remark += " The judge is a small classifier of real images."
        return remark, [name for name in _COLUMNS if any(name in own for own in metrics)]


study = study_function(Study)
