"""A run's folder: who may write to it, and what is recorded there of the run."""

import json
import os
import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import discreta
from discreta.config import flatten
from discreta.console import note
from discreta.data.content import same_data
from discreta.data.dataset import data_root
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, existing, writable_folder
from discreta.training.checkpoints import Checkpoints
from discreta.training.config import RunConfig
from discreta.training.run_files import check_run_files, write_config
from discreta.training.world import World
from discreta.versions import Format, added

RECORD = "run.json"
FIT = "fit.safetensors"
"""What a run that is fitted in one go keeps, in place of checkpoints."""
RUN = Format("discreta.run", [[added({"counts": {}, "budget": None})]])
_LIBRARIES = {"torch", "torchvision", "timm", "diffusers", "transformers", "numpy", "pillow"}
_CHANGED_PARTS = {
    "backbone": "the backbone has other layers, settings or code",
    "loss": "the loss has other settings or code",
    "process": "the forward process has other rates",
    "quantizer": "the quantizer has other settings or code",
    "network": "the network has other layers, settings or code",
    "source": "the model that this run started from, or learns from, has changed",
}

C = TypeVar("C", bound=RunConfig)


def with_paths(config: C, model: str, data_path: str | None, has_datasets: bool) -> C:
    """Name the run's folder if the config does not, and make the data's path absolute."""
    if data_path and has_datasets:
        raise DiscretaError("give data.path or data sets, not both")
    data = data_root(data_path) if data_path else None
    name = data.stem if data else "dataset" if has_datasets else "digits"
    folder = config.output_dir or str(Path("runs", f"{model}-{name}"))
    writable_folder(folder)
    return config.updated({"output_dir": folder, "data.path": data})


def folder_of(config: RunConfig) -> Path:
    return Path(str(config.output_dir)).expanduser()


def enclosing_run(path: PathLike) -> Path | None:
    """Return the run whose folder, `model/` folder, model file or checkpoint `path` is."""
    path = existing(path)
    folder = path if path.is_dir() else path.parent
    if folder.resolve().name in ("model", "checkpoints"):
        folder = Path(os.path.normpath(folder / ".."))
    elif folder != path:
        return None
    return folder if (folder / RECORD).is_file() else None


def has_begun(run: Path) -> bool:
    return (run / RECORD).exists() and bool(Checkpoints(run).steps() or (run / FIT).exists())


def read_record(run: Path) -> dict[str, Any]:
    record = RUN.read_json(run / RECORD)
    if not {"identity", "config"} <= record.keys():
        raise DiscretaError(f"{run / RECORD}: not the record of a Discreta run")
    return record


@contextmanager
def open_run(
    config: RunConfig,
    world: World,
    identity: Mapping[str, Any],
    counts: Mapping[str, int] | None = None,
    may_change: Collection[str] = (),
    *,
    results: Collection[str] = (),
    **details: Any,
) -> Iterator[Path]:
    """Lock the run's folder, check that it is this run's, and record the run in it.

    `identity` is what a resume may not change: the model and the data, but for its dotted keys in
    `may_change`. `counts` of things in the data let a refusal say what changed.
    `results` name the files that the run will end by writing. `details` are recorded.
    """
    run, identity = folder_of(config), _whole_identity(config, identity)
    details = {"counts": counts or {}, **details}
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(lock(run))
            check_run_files(run, results, is_new=not (run / RECORD).exists())
            fixed = {key: value for key, value in flatten(identity) if key not in may_change}
            _check_resume(run, config, fixed, counts or {})
            versions = {"python": platform.python_version(), "discreta": discreta.__version__}
            versions |= {name: metadata.version(name) for name in sorted(_LIBRARIES)}
            record = {"identity": identity, "libraries": versions, **details}
            record["budget"] = recorded_budget(run)
            _write_record(run, config, record)

        world.on_first(claim)
        yield run


def amend_record(run: Path, config: RunConfig, **details: Any) -> None:
    """Record what has become known only since `open_run`."""
    _write_record(run, config, read_record(run) | details)


def _write_record(run: Path, config: RunConfig, record: Mapping[str, Any]) -> None:
    RUN.write_json(run / RECORD, {**record, "config": config.model_dump(mode="json")})
    write_config(run, config)


def recorded_budget(run: Path) -> dict[str, float] | None:
    """Return the `minutes` that a run in progress began with, and the `steps` that they came to."""
    return read_record(run)["budget"] if Checkpoints(run).steps() else None


def holds_another_run(config: RunConfig, identity: Mapping[str, Any]) -> bool:
    """Return whether the config's folder records a run with other values, model or data."""
    run = folder_of(config)
    if not (run / RECORD).exists():
        return False
    record = read_record(run)
    places: Any = {"output_dir": True, "device": True, "data": {"path"}}
    had = config.upgraded(record["config"])
    return bool(
        _conflicts(record["identity"], _whole_identity(config, identity))
        or differences(had, config.model_dump(mode="json", exclude=places))
    )


def _whole_identity(config: RunConfig, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Return `identity` as the record holds it."""
    return json.loads(json.dumps({**identity, "optimizer": {"name": config.optimizer.name}}))


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Hold the folder for this process.

    The lock is a POSIX one, which forked loader workers do not inherit: after `kill -9`
    it is free at once, although the workers linger.
    """
    import fcntl  # absent on Windows, where the models still load and run

    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise DiscretaError(f"{folder}: cannot write there: {error.strerror}") from error
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise DiscretaError(
                f"{folder}: another run is using this folder; wait, or choose another output_dir"
            ) from None
        yield


def _check_resume(
    run: Path, config: RunConfig, identity: Mapping[str, Any], counts: Mapping[str, int]
) -> None:
    advice = "Nothing was changed; choose another output_dir"
    if not (run / RECORD).exists():
        return
    record, steps = read_record(run), Checkpoints(run).steps()
    if not has_begun(run):
        if any(run.glob("model/*.safetensors")):
            raise DiscretaError(f"{run}: it holds a model, but no checkpoint to resume. {advice}")
        return
    had = config.upgraded(record["config"])
    changes = differences(had, config.model_dump(mode="json"))
    # Of a key that came into the identity later, the config tells what the run had.
    if conflicts := _conflicts(dict(flatten(had)) | dict(flatten(record["identity"])), identity):
        if "data.fingerprint" in conflicts:
            conflicts["data.fingerprint"] = _change_of_data(record["counts"], counts)
        found = "".join(f"\n  {line}" for line in (conflicts | changes).values())
        raise DiscretaError(
            f"{run}: cannot resume with another model or data set:{found}\n{advice}"
        )
    if steps and config.train.steps and config.train.steps < steps[-1]:
        raise DiscretaError(
            f"{run}: train.steps is {config.train.steps}, but the run is already at step "
            f"{steps[-1]}. {advice}"
        )
    note(f"keys that are not set keep this run's values, which are in {run / 'config.yaml'}")
    for change in changes.values():
        note(f"changed since this run last started: {change}")


def _change_of_data(before: Mapping[str, int], now: Mapping[str, int]) -> str:
    if not before:
        totals = [f"{count:,} {name}" for name, count in now.items() if " of " not in name]
        return f"the data has other files, labels or captions; there are now {first_few(totals)}"
    counts = {name: (before.get(name, 0), now.get(name, 0)) for name in {**before, **now}}
    changed = [f"{name} went from {a:,} to {b:,}" for name, (a, b) in counts.items() if a != b]
    if not changed:
        return "the data is as large as before, but has other pixels, labels, captions or splits"
    return f"the data has changed: {first_few(changed, 8)}"


def _conflicts(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Describe how two identities differ, with words in place of digests."""
    conflicts = differences(old, new)
    if "data.fingerprint" in conflicts:
        before, now = (dict(flatten(both))["data.fingerprint"] for both in (old, new))
        if same_data(before, now):
            del conflicts["data.fingerprint"]
    described = {}
    for key, text in conflicts.items():
        part, _, name = key.partition(".")
        if part in _CHANGED_PARTS:
            described[part] = _CHANGED_PARTS[part]
        elif part == "encoders":
            described[key] = f"the {name.replace('_', ' ')} has other files"
        else:
            described[key] = text
    return described


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Describe the keys that differ. One that only a later release records is no difference."""
    before = dict(flatten(old))
    return {
        key: f"{key} was {before[key]} and is now {value}"
        for key, value in flatten(new)
        if before.get(key, value) != value
    }
