"""What the `discreta didicm` commands do, and print."""

import json
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from discreta.console import is_main_process, note, table_lines, warn
from discreta.data.folders import Folder, expand
from discreta.didicm.config import Config, DataSection
from discreta.didicm.data.corrections import COLUMNS
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import CROSS_VALIDATION
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.evaluation.corruption import described, read_corruption
from discreta.didicm.evaluation.metrics import NOTHING_MEASURED, TOP, on_seen_images
from discreta.didicm.evaluation.other_data import score_other_data
from discreta.didicm.evaluation.scoring import evaluate, evaluate_run, own_splits
from discreta.didicm.networks.authors import import_checkpoint
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.inference import infer
from discreta.didicm.prediction.onnx_file import export_onnx
from discreta.didicm.run import results, workflow
from discreta.didicm.run.study import Study
from discreta.errors import DiscretaError
from discreta.files import existing, format_csv, read_json, read_names, unused_folder
from discreta.studies.running import print_study
from discreta.training.checkpoints import Checkpoints
from discreta.training.evaluating import print_results, report_folder
from discreta.training.run_folder import enclosing_run

_SUSPECTS: tuple[str, ...] = ("path", "split", "label", "suggested", "score")
_DUPLICATES = ("path", "split", "label", "twin_path", "twin_split", "twin_label", "left_out")


def train(arguments: Namespace) -> None:
    run = workflow.train(Config.load(arguments.config, arguments.overrides))
    if is_main_process():
        metrics = read_json(run / "report" / "metrics.json")
        last = max(Checkpoints(run).steps(), default=0)
        weights = f"the last checkpoint, of step {last:,}"
        if metrics["step"] != last:
            weights = (
                f"the checkpoint of step {metrics['step']:,} of {last:,}, which validated best"
            )
        print(_summary(metrics))
        if (found := Audit.read(run)) and (found.suspects or found.duplicates):
            print(f"{found}\naudit:  discreta didicm audit {shlex.quote(str(run))}")
        print(f"model:  {run / 'model'}" + (f" ({weights})" if last else ""))
        print(f"report: {run / 'report' / 'report.html'}")


def eval_(arguments: Namespace) -> None:
    trained = Classifier.load(arguments.run, arguments.device)
    classifier = _with_sampler(trained, arguments)
    damage = [word for word in arguments.overrides if word.startswith("degrade.")]
    reading = [word for word in arguments.overrides if word not in damage]
    corruption = read_corruption(damage)
    usual = classifier is trained and not arguments.data and not corruption
    report = report_folder(arguments.run, arguments.out, usual, pictures=["trajectories.png"])
    run = enclosing_run(arguments.run)
    if corruption and run and report.resolve() == (run / "report").resolve():
        raise DiscretaError(f"{report} holds the run's own report; choose another --out")
    if arguments.data:
        scored = score_other_data(classifier, run, arguments.data, reading, corruption)
        metrics = evaluate(classifier, scored, report)
    elif reading:
        raise DiscretaError(
            f"'{reading[0]}' needs --data: a run keeps its own keys, except for those of degrade"
        )
    else:
        metrics = evaluate_run(classifier, own_splits(classifier), run, report, corruption)
    if arguments.json and arguments.data and (seen := on_seen_images(metrics)):
        note(seen)
    print_results(metrics, _summary(metrics), report, arguments.json)


def predict(arguments: Namespace) -> None:
    page = DataSection().for_other_data(arguments.overrides, allowed=["page"]).page
    trained = Classifier.load(arguments.run, arguments.device, page=page)
    classifier = _with_sampler(trained, arguments)
    sets_of = _set_maker(classifier, arguments.coverage, arguments.per_class)
    files, problems = [], []
    for path in arguments.paths:
        try:
            files += expand([path])
        except DiscretaError as error:
            problems.append(error)
    detector, flags = classifier.novelty_detector, []

    def observe(_: Tensor, features: Tensor) -> None:
        if detector:
            flags.extend((detector.novelty(features) > detector.threshold).tolist())

    result = infer(classifier, files, arguments.batch_size, skip_unreadable=True, observe=observe)
    read = [file for index, file in enumerate(files) if index not in result.skipped]
    if read:
        entries = _predictions(
            classifier, read, result.probs, sets_of(result.probs), arguments.top_k
        )
        flagged = [{**entry, "unfamiliar": flag} for entry, flag in zip_longest(entries, flags)]
        _print_predictions(flagged, arguments)
    if problems := [*problems, *result.skipped.values()]:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise DiscretaError(
            f"classified {len(read):,}, and could not read {len(problems):,}:{listed}"
        )


def audit(arguments: Namespace) -> None:
    found = results.audit(arguments.run, device=arguments.device)
    lists = {_SUSPECTS: found.suspects, _DUPLICATES: found.duplicates}
    columns = _DUPLICATES if arguments.duplicates else _SUSPECTS
    if arguments.json:
        print(json.dumps(lists[columns], indent=2))
    elif arguments.csv:
        header = _DUPLICATES if arguments.duplicates else COLUMNS
        cells = ([entry.get(key, "") for key in header] for entry in lists[columns])
        print(format_csv([header, *cells]), end="")
    else:
        for keys in [_DUPLICATES] if arguments.duplicates else lists:
            rows = [
                [format(e[key], ".3f" if key == "score" else "") for key in keys]
                for e in lists[keys]
            ]
            if rows:
                print(*table_lines(keys, rows), "", sep="\n")
    note(str(found))
    if not found.cross_validated:
        note("this model has learned its training labels; a run of --config photos finds more")


def export(arguments: Namespace) -> None:
    classifier = Classifier.load(arguments.run, "cpu")
    export_onnx(classifier, arguments.out)
    size, count = Preprocessing.of(classifier.config).size, len(classifier.classes)
    sides = "H, W" if classifier.config.data.crop_rule == "native" else f"{size}, {size}"
    print(f"{arguments.out}: uint8 pixels [N, {sides}, 3] to probabilities [N, {count}]")


def study(arguments: Namespace) -> None:
    print_study(Study.of(arguments.config, arguments.overrides))


def import_(arguments: Namespace) -> None:
    out, names = unused_folder(arguments.out), None
    if arguments.classes and (source := existing(arguments.classes)).is_dir():
        from timm.utils import natural_key  # the order in which timm numbers class folders

        names = sorted((folder.name for folder in Folder(source).subfolders), key=natural_key)
    elif arguments.classes:
        names = read_names(source)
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


def _set_maker(
    classifier: Classifier, coverage: float | None, per_class: bool | None
) -> Callable[[np.ndarray], Sequence[np.ndarray | None]]:
    """Return a function from probabilities to sets. Wrong flags are refused before any work."""
    calibration, usual = classifier.calibration, classifier.config.calibration
    if not calibration.has_sets:
        if coverage is not None or per_class:
            flag = "--per-class" if per_class else "--coverage"
            raise DiscretaError(f"{flag} needs a calibration, and this model and sampler have none")
        return lambda probs: [None] * len(probs)
    sets = partial(
        calibration.sets,
        coverage=usual.coverage if coverage is None else coverage,
        per_class=usual.per_class if per_class is None else per_class,
    )
    sets(np.empty((0, len(classifier.classes))))
    return sets


def _predictions(
    classifier: Classifier,
    files: list[str],
    raw: np.ndarray,
    sets: Sequence[np.ndarray | None],
    top_k: int,
) -> Iterator[dict[str, Any]]:
    calibration, classes = classifier.calibration, classifier.classes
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
        last = ["set", "unfamiliar"]
        rows = [
            [
                e["path"],
                *(v for top in e["top"] for v in top.values()),
                *(json.dumps(e[key]) for key in last),
            ]
            for e in entries
        ]
        print(format_csv([["path", "label", "probability", *others, *last], *rows]), end="")
        return
    rows = [
        [
            entry["path"],
            *(f"{top['label']} {top['probability']:.1%}" for top in entry["top"]),
            "–" if entry["set"] is None else f"{{{', '.join(entry['set'])}}}",
            "unfamiliar" if entry["unfamiliar"] else "",
        ]
        for entry in entries
    ]
    header = ["image", "class", *(f"#{rank}" for rank in ranks), "prediction set", ""]
    print(*table_lines(header, rows), sep="\n")


def _summary(metrics: Mapping[str, Any]) -> str:
    if not metrics["measured"]:
        return NOTHING_MEASURED
    top5 = f"top-5 {metrics['top5']:.2%}, " if len(metrics["per_class"]) > TOP else ""
    lines = [
        f"{metrics['split']}, {metrics['count']:,} images: top-1 {metrics['top1']:.2%}, "
        f"balanced {metrics['balanced_top1']:.2%}, {top5}"
        f"NLL {metrics['nll']:.3f}, Brier {metrics['brier']:.3f}, "
        f"ECE {metrics['ece']:.3f}, NFE {metrics['nfe']:.3g}"
    ]
    if corruption := metrics.get("corruption"):
        lines.append(described(corruption))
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
    if metrics["split"] == CROSS_VALIDATION:
        lines.append("these figures take the labels as given, so wrong ones make them look worse")
    elif seen := on_seen_images(metrics):
        lines.append(seen)
    return "\n".join(lines)
