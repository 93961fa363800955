"""The settings of a run that goes on: its own, except where the user now says otherwise."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from discreta.config import chosen_keys, flatten, keys_of, merge, nest
from discreta.data.depth import PixelRange
from discreta.data.ranging import Setting
from discreta.errors import DiscretaError
from discreta.training.config import RunConfig
from discreta.training.run_folder import folder_of, has_begun, read_record, recorded_budget

_PLACES = {"output_dir", "device", "data.path"}  # of this start, and not of the run

C = TypeVar("C", bound=RunConfig)


def resumed(config: C, anew: Collection[str] = ()) -> C:
    """Return `config`, with the keys that the user did not set taken from its run's record.

    Keys in `anew` are never taken. Nothing is, if the folder has no checkpoint, or if the config
    asks for another model or kind of data, which `open_run` then refuses.
    """
    had, chosen = _recorded(config), chosen_keys(config)
    if not had or bool(had.get("data.path")) != bool(chosen.get("data.path")):
        return config
    for key, _ in flatten(read_record(folder_of(config))["identity"]):
        if chosen.get(key) not in (None, had.get(key)):
            return config
    kept = ({key for key, _ in keys_of(type(config))} & had.keys()) - _PLACES - set(anew)
    config = type(config)(**merge(nest({key: had[key] for key in kept}), nest(chosen)))
    if minutes := config.train.minutes:
        return config.updated({"train.steps": _steps_at_first_pace(folder_of(config), minutes)})
    return config


def _steps_at_first_pace(run: Path, minutes: float) -> int:
    """A resume is never timed: another count would change the learning rate of every step."""
    if not (budget := recorded_budget(run)):
        raise DiscretaError(
            f"{run}: train.minutes is {minutes:g}, but this run began without a time budget. "
            "Nothing was changed; set train.steps to make it longer, or choose another output_dir"
        )
    return max(1, round(minutes / budget["minutes"] * budget["steps"]))


def range_to_train_in(config: RunConfig, given: PixelRange | None) -> Setting:
    """Return the pixel range that is given, or that the run began with. A new run finds its own."""
    if given or not (had := _recorded(config)):
        return given or "auto"
    recorded = had.get("data.pixel_range")
    return (recorded[0], recorded[1]) if recorded else None


def _recorded(config: RunConfig) -> dict[str, Any]:
    """Return the dotted keys of the run that `config` would resume, or none for a new run."""
    run = folder_of(config)
    if not has_begun(run):
        return {}
    return dict(flatten(config.upgraded(read_record(run)["config"])))
