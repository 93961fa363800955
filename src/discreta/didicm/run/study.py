"""What a study needs to know of DiDiCM."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from discreta.data.labelled import Labelled
from discreta.didicm.config import Config
from discreta.didicm.data.splits import Splits
from discreta.didicm.evaluation.corruption import check_corruption, read_corruption
from discreta.didicm.evaluation.metrics import TOP
from discreta.didicm.evaluation.scoring import evaluate_run
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run import workflow
from discreta.didicm.run.calibrating import calibrated
from discreta.didicm.run.parts import Parts as OwnParts
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.task import best_by
from discreta.errors import DiscretaError
from discreta.studies.cells import Parts
from discreta.studies.config import Column, Keys, Planned, StudyConfig
from discreta.studies.results import CLEAN
from discreta.studies.running import study_function
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.logs import read_rows
from discreta.training.run_folder import folder_of
from discreta.versions import Stored

_CHECKPOINTS = {"best": "Best checkpoint by validation", "last": "Last checkpoint"}
_COLUMNS = {
    "top1": Column("Top-1 %", 100, 2, is_plotted=True),
    "top5": Column("Top-5 %", 100, 2),
    "nll": Column("NLL", is_plotted=True),
    "ece": Column("ECE"),
    "nll_tempered": Column("NLL, tempered"),
    "ece_tempered": Column("ECE, tempered"),
}


class Study(StudyConfig):
    recipes = "didicm"
    run_config = Config
    train = workflow.train
    columns = _COLUMNS
    checkpoints = _CHECKPOINTS

    corruptions: dict[str, Keys] = Field(default_factory=dict)
    """DiDiCM alone: named sets of `degrade` keys, under which each trained model is also scored."""

    def tests(self) -> dict[str, Keys]:
        if CLEAN in self.corruptions:
            raise DiscretaError(f"corruptions: '{CLEAN}' is always scored; choose another name")
        return {name: read_corruption(keys) for name, keys in self.corruptions.items()}

    def plan(self, config: Config, parts: Parts) -> Planned:
        plan = make_plan(config.updated({"train.export": "best"}), *_divided(parts))
        for corruption in self.tests().values():
            check_corruption(corruption, plan.config, plan.splits)
        return Planned(plan.config, plan.identity, plan.splits.final.fingerprint())

    def run(self, config: Config, parts: Parts) -> Stored:
        given, own = _divided(parts)
        callbacks = parts.get("callbacks", ())
        run, splits = workflow.fit(config, given, own, callbacks)
        scores = next(_scored(config, own, splits, [{}]))
        for callback in callbacks:
            callback.on_end(run, scores["best"])
        return {"validation": max(row.get(best_by(config), 0) for row in read_rows(run)), **scores}

    def rescore(self, config: Config, parts: Parts, tests: Sequence[Keys]) -> Iterator[Stored]:
        given, own = _divided(parts)
        return _scored(config, own, make_plan(config, given, own).splits, tests)

    def figure(self, metrics: Stored, column: str) -> float | None:
        if not metrics.get("measured", True):
            return None
        name = column.removesuffix("_tempered")
        return (metrics["uncalibrated"] if name == column else metrics)[name]

    def legend(self, metrics: Sequence[Stored]) -> tuple[str, list[str]]:
        splits = " or ".join(dict.fromkeys(own["split"] for own in metrics))
        remark = f"on the {splits} split. Tempered is after temperature scaling."
        remark += " A corruption is applied at test time alone." * bool(self.corruptions)
        has_many_classes = any(len(own["per_class"]) > TOP for own in metrics)
        return remark, [name for name in _COLUMNS if name != "top5" or has_many_classes]


study = study_function(Study)


def _divided(parts: Parts) -> tuple[dict[str, Labelled], OwnParts]:
    """Return the data sets by their splits' names, and the parts of the model."""
    given = {
        name.removesuffix("_data"): Labelled.from_dataset(part)
        for name, part in parts.items()
        if name.endswith("_data")
    }
    return given, OwnParts(**{name: parts[name] for name in parts.keys() & vars(OwnParts())})


def _scored(
    config: Config, own: OwnParts, splits: Splits, corruptions: Sequence[Keys]
) -> Iterator[Stored]:
    """Yield the metrics of the best checkpoint and the last, under each corruption."""
    run = folder_of(config)
    best = last = _load(run, config, own)
    if (step := max(Checkpoints(run).steps(), default=0)) != best.step:
        last = _load(run, config, own)
        last.network.load_state_dict(Checkpoint.read(Checkpoints(run).path(step)).weights)
        last = calibrated(replace(last, step=step), splits.calibration)
    for corruption in corruptions:
        first = evaluate_run(best, splits, run, corruption=corruption)
        second = first if last is best else evaluate_run(last, splits, run, corruption=corruption)
        yield {"best": first, "last": second}


def _load(run: Path, config: Config, own: OwnParts) -> Classifier:
    return Classifier.load(run, config.device, own.network, backbone=own.backbone)
