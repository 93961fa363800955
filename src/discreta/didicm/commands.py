"""What the `discreta didicm` commands do, and print."""

import json
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from discreta.console import is_main_process, warn
from discreta.data.folders import expand, subfolders
from discreta.didicm.config import Config
from discreta.didicm.evaluation.scoring import all_under, evaluate, held_out
from discreta.didicm.networks.authors import import_checkpoint
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.didicm.run import workflow
from discreta.errors import DiscretaError
from discreta.files import existing, format_csv, read_json, read_text, unused_folder
from discreta.training.checkpoints import Checkpoints
from discreta.training.evaluating import print_results, report_folder


def train(arguments: Namespace) -> None:
    run = workflow.train(Config.load(arguments.config, arguments.overrides))
    if is_main_process():
        metrics, last = read_json(run / "report" / "metrics.json"), Checkpoints(run).steps()[-1]
        weights = f"the last checkpoint, of step {last:,}"
        if metrics["step"] != last:
            weights = (
                f"the checkpoint of step {metrics['step']:,} of {last:,}, which validated best"
            )
        print(_summary(metrics))
        print(f"model:  {run / 'model'} ({weights})\nreport: {run / 'report' / 'report.html'}")


def eval_(arguments: Namespace) -> None:
    trained = Classifier.load(arguments.run, arguments.device)
    classifier = _with_sampler(trained, arguments)
    usual = classifier is trained and not arguments.data
    report = report_folder(arguments.run, arguments.out, usual, pictures=["trajectories.png"])
    if arguments.data:
        split, parts = arguments.data, all_under(arguments.data, classifier)
    else:
        split, data = held_out(classifier)
        parts = [data]
    metrics = evaluate(classifier, split, *parts, report=report)
    print_results(metrics, _summary(metrics), report, arguments.json)


def predict(arguments: Namespace) -> None:
    classifier = _with_sampler(Classifier.load(arguments.run, arguments.device), arguments)
    coverage = _coverage(classifier, arguments.coverage)
    files, problems = [], []
    for path in arguments.paths:
        try:
            files += expand([path])
        except DiscretaError as error:
            problems.append(error)
    result = infer(classifier, files, arguments.batch_size, skip_unreadable=True)
    read = [file for index, file in enumerate(files) if index not in result.skipped]
    if read:
        entries = _predictions(classifier, read, result.probs, coverage, arguments.top_k)
        _print_predictions(list(entries), arguments)
    if problems := [*problems, *result.skipped.values()]:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise DiscretaError(
            f"classified {len(read):,}, and could not read {len(problems):,}:{listed}"
        )


def study(arguments: Namespace) -> None:
    from discreta.didicm.run.study import Study, run_study  # matplotlib takes a second

    folder = run_study(Study.load(arguments.config, arguments.overrides))
    print(read_text(folder / "study.md"))
    print(f"study.md, study.csv and study.png are in {folder}")


def import_(arguments: Namespace) -> None:
    out, names = unused_folder(arguments.out), None
    if arguments.classes and (source := existing(arguments.classes)).is_dir():
        from timm.utils import natural_key  # the order in which timm numbers class folders

        names = sorted((folder.name for folder in subfolders(source)), key=natural_key)
    elif arguments.classes:
        names = [line.strip() for line in read_text(source).splitlines() if line.strip()]
    classifier = Classifier(*import_checkpoint(arguments.file, names, arguments.image_size))
    classifier.save(out)
    model, size = classifier.config.model, classifier.config.data.image_size
    print(f"{model.backbone} at {size} px, {len(classifier.classes):,} classes: {out}")


def _with_sampler(classifier: Classifier, arguments: Namespace) -> Classifier:
    flags = {key: getattr(arguments, key) for key in ("method", "solver", "steps", "particles")}
    chosen = classifier.with_sampler(**{k: v for k, v in flags.items() if v is not None})
    if classifier.calibration.has_sets and chosen is not classifier:
        warn(
            "the temperature and prediction sets were fitted for another sampler, and are not used"
        )
    return chosen


def _coverage(classifier: Classifier, asked: float | None) -> float:
    if asked is None:
        return classifier.config.calibration.coverage
    if not classifier.calibration.has_sets:
        raise DiscretaError("--coverage needs a calibration, and this model and sampler have none")
    if not 0 < asked < 1:
        raise DiscretaError(f"the coverage must lie between 0 and 1, and is {asked}")
    return asked


def _predictions(
    classifier: Classifier, files: list[str], raw: np.ndarray, coverage: float, top_k: int
) -> Iterator[dict[str, Any]]:
    calibration, classes = classifier.calibration, classifier.classes
    sets = calibration.sets(raw, coverage) if calibration.has_sets else [None] * len(files)
    for file, probs, members in zip(files, calibration.temper(raw), sets, strict=True):
        best = np.argsort(-probs, kind="stable")[:top_k]
        top = [{"label": classes[i], "probability": float(probs[i])} for i in best]
        named = None if members is None else [classes[i] for i in members]
        yield {"path": file, **top[0], "top": top, "set": named}


def _print_predictions(entries: list[dict[str, Any]], arguments: Namespace) -> None:
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    ranks = range(2, len(entries[0]["top"]) + 1)
    if arguments.csv:
        others = [f"{column}_{rank}" for rank in ranks for column in ("label", "probability")]
        rows = [
            [e["path"], *(v for top in e["top"] for v in top.values()), json.dumps(e["set"])]
            for e in entries
        ]
        print(format_csv([["path", "label", "probability", *others, "set"], *rows]), end="")
        return
    rows = [
        [
            entry["path"],
            *(f"{top['label']} {top['probability']:.1%}" for top in entry["top"]),
            "–" if entry["set"] is None else f"{{{', '.join(entry['set'])}}}",
        ]
        for entry in entries
    ]
    _print_table([["image", "class", *(f"#{rank}" for rank in ranks), "prediction set"], *rows])


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def _summary(metrics: Mapping[str, Any]) -> str:
    lines = [
        f"{metrics['split']}, {metrics['count']:,} images: top-1 {metrics['top1']:.2%}, "
        f"top-5 {metrics['top5']:.2%}, NLL {metrics['nll']:.3f}, Brier {metrics['brier']:.3f}, "
        f"ECE {metrics['ece']:.3f}, NFE {metrics['nfe']:.3g}"
    ]
    if metrics["temperature"] != 1:
        raw = metrics["uncalibrated"]
        lines.append(
            f"without the temperature of {metrics['temperature']:.2f}: "
            f"NLL {raw['nll']:.3f}, ECE {raw['ece']:.3f}"
        )
    if sets := metrics["sets"]:
        lines.append(
            f"{sets['target']:.0%} prediction sets cover {sets['coverage']:.1%}, "
            f"with {sets['mean_size']:.2f} classes on average"
        )
    return "\n".join(lines)
