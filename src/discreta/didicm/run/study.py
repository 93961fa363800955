"""What a study needs to know of DiDiCM."""

from collections.abc import Sequence
from dataclasses import replace

from discreta.didicm.config import Config
from discreta.didicm.evaluation.metrics import TOP
from discreta.didicm.evaluation.scoring import evaluate_run
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.run.calibrating import calibrated
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.task import best_by
from discreta.didicm.run.workflow import fit
from discreta.studies.config import Column, Planned, StudyConfig
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.logs import read_rows
from discreta.versions import Stored

_CHECKPOINTS = {"best": "Best checkpoint by validation", "last": "Last checkpoint"}
_COLUMNS = {
    "top1": Column("Top-1 %", 100, 2),
    "top5": Column("Top-5 %", 100, 2),
    "nll": Column("NLL"),
    "ece": Column("ECE"),
    "nll_tempered": Column("NLL, tempered"),
    "ece_tempered": Column("ECE, tempered"),
}


class Study(StudyConfig):
    recipes = "didicm"
    defaults = Config()
    columns = _COLUMNS
    plotted = ("top1", "nll")
    checkpoints = _CHECKPOINTS

    def plan(self, config: Config) -> Planned:
        plan = make_plan(config.updated({"train.export": "best"}))
        return Planned(plan.config, plan.identity, plan.splits.final.fingerprint())

    def run(self, config: Config) -> Stored:
        run, splits = fit(config)
        classifier = Classifier.load(run, config.device)
        best = last = evaluate_run(classifier, splits, run)
        if (step := max(Checkpoints(run).steps(), default=0)) != classifier.step:
            classifier.network.load_state_dict(Checkpoint.read(Checkpoints(run).path(step)).weights)
            classifier = calibrated(replace(classifier, step=step), splits.calibration)
            last = evaluate_run(classifier, splits, run)
        validation = max(row.get(best_by(classifier.config), 0) for row in read_rows(run))
        return {"validation": validation, "best": best, "last": last}

    def figure(self, metrics: Stored, column: str) -> float:
        name = column.removesuffix("_tempered")
        return (metrics["uncalibrated"] if name == column else metrics)[name]

    def legend(self, metrics: Sequence[Stored]) -> tuple[str, list[str]]:
        remark = f"on the {metrics[0]['split']} split. Tempered is after temperature scaling."
        has_many_classes = any(len(own["per_class"]) > TOP for own in metrics)
        return remark, [name for name in _COLUMNS if name != "top5" or has_many_classes]
