"""A run's folder: who may write to it, and what is recorded there of the run."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import discreta
from discreta.config import flatten
from discreta.console import note
from discreta.data.depth import PixelRange
from discreta.data.ranging import Setting
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing, read_json, writable_folder, write_json, write_text
from discreta.training.checkpoints import Checkpoints
from discreta.training.config import RunConfig
from discreta.training.world import World

RECORD = "run.json"
VERSION = 1
_LIBRARIES = {"torch", "torchvision", "timm", "diffusers", "transformers", "numpy", "pillow"}

C = TypeVar("C", bound=RunConfig)


def with_paths(config: C, model: str, data_path: str | None, has_datasets: bool) -> C:
    """Name the run's folder if the config does not, and make the data's path absolute."""
    if data_path and has_datasets:
        raise DiscretaError("give data.path or data sets, not both")
    data = existing(data_path).resolve() if data_path else None
    name = data.stem if data else "dataset" if has_datasets else "digits"
    folder = config.output_dir or str(Path("runs", f"{model}-{name}"))
    writable_folder(folder)
    return config.updated({"output_dir": folder, "data.path": data})


def range_to_train_in(config: RunConfig, given: PixelRange | None) -> Setting:
    """Return the pixel range that is given, or that the run began with. A new run finds its own."""
    run = Path(str(config.output_dir)).expanduser()
    if given or not ((run / RECORD).exists() and Checkpoints(run).steps()):
        return given or "auto"
    recorded = read_record(run)["config"].get("data", {}).get("pixel_range")
    return (recorded[0], recorded[1]) if recorded else None


def enclosing_run(path: PathLike) -> Path | None:
    """Return the run whose folder, `model/` folder, model file or checkpoint `path` is."""
    path = existing(path)
    folder = path if path.is_dir() else path.parent
    if folder.resolve().name in ("model", "checkpoints"):
        folder = Path(os.path.normpath(folder / ".."))
    elif folder != path:
        return None
    return folder if (folder / RECORD).is_file() else None


def read_record(run: Path) -> dict[str, Any]:
    record = read_json(run / RECORD)
    if not isinstance(record, dict) or not {"version", "identity", "config"} <= record.keys():
        raise DiscretaError(f"{run / RECORD}: not the record of a Discreta run")
    if record["version"] != VERSION:
        raise DiscretaError(
            f"{run / RECORD}: format version {record['version']} is newer than this Discreta "
            f"reads ({VERSION}); upgrade Discreta"
        )
    return record


@contextmanager
def open_run(
    config: RunConfig, world: World, identity: Mapping[str, Any], **details: Any
) -> Iterator[Path]:
    """Lock the run's folder, check that it is this run's, and record the run in it.

    `identity` is what a resume may not change: the model and the data. `details` are recorded.
    """
    run = Path(str(config.output_dir)).expanduser()
    identity = _whole_identity(config, identity)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(lock(run))
            _check_resume(run, config, identity)
            versions = {"python": platform.python_version(), "discreta": discreta.__version__}
            versions |= {name: metadata.version(name) for name in sorted(_LIBRARIES)}
            record = {"version": VERSION, "identity": identity, "libraries": versions, **details}
            write_json(run / RECORD, {**record, "config": config.model_dump(mode="json")})
            write_text(run / "config.yaml", config.to_yaml())

        world.on_first(claim)
        yield run


def holds_another_run(config: RunConfig, identity: Mapping[str, Any]) -> bool:
    """Return whether the config's folder records a run with other values, model or data."""
    run = Path(str(config.output_dir)).expanduser()
    if not (run / RECORD).exists():
        return False
    record = read_record(run)
    places: Any = {"output_dir": True, "device": True, "data": {"path"}}
    return bool(
        _differences(record["identity"], _whole_identity(config, identity))
        or _differences(record["config"], config.model_dump(mode="json", exclude=places))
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


def _check_resume(run: Path, config: RunConfig, identity: Mapping[str, Any]) -> None:
    advice = "Nothing was changed; choose another output_dir"
    if not (run / RECORD).exists():
        for name in ("config.yaml", "metrics.jsonl", "checkpoints", "model", "report"):
            if (run / name).exists():
                raise DiscretaError(f"{run}: not a run's folder, and it holds {name}. {advice}")
        return
    record, steps = read_record(run), Checkpoints(run).steps()
    if not steps:
        if any(run.glob("model/*.safetensors")):
            raise DiscretaError(f"{run}: it holds a model, but no checkpoint to resume. {advice}")
        return
    if conflicts := _differences(record["identity"], identity):
        raise DiscretaError(
            f"{run}: cannot resume with another model or data set: "
            f"{'; '.join(conflicts[:5])}. {advice}"
        )
    if config.train.steps is not None and config.train.steps < steps[-1]:
        raise DiscretaError(
            f"{run}: train.steps is {config.train.steps}, but the run is already at step "
            f"{steps[-1]}. {advice}"
        )
    for change in _differences(record["config"], config.model_dump(mode="json")):
        note(f"changed since this run last started: {change}")


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe the keys that differ. One that only a later release records is no difference."""
    before = dict(flatten(old))
    return [
        f"{key} was {before[key]} and is now {value}"
        for key, value in flatten(new)
        if before.get(key, value) != value
    ]
