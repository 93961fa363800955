"""What a model file says of its run: no path, for the file is made to be handed on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from discreta.config import flatten, nest
from discreta.hub import is_here
from discreta.training.run_folder import enclosing_run, read_record

_PATHS = {"output_dir", "data.path", "data.cache_dir", "model.init_from", "teacher.path"}
_PATHS_OR_HUB_NAMES = {
    "text.encoder",
    "latents.vae",
    "evaluation.feature_model",
    "evaluation.clip_model",
}


def shareable(training: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's `training` without the keys that name a place on this machine."""
    public = {k: v for k, v in training.items() if k != "source" or not is_here(v)}
    if "config" in training:
        from discreta.aquarius.config import Config  # imports the diffusion code

        config = dict(flatten(Config.upgraded(training["config"])))
        kept = {key: value for key, value in config.items() if not _is_place(key, value)}
        public["config"] = nest({**kept, "version": Config.format.version})
        if config.get("data.path"):  # a fingerprint says that the config leads to the data
            public["data_fingerprint"] = None
    return public


def with_paths(training: Mapping[str, Any], location: Path | None) -> dict[str, Any]:
    """Return the `training` of the model at `location`, whole again if it lies in its run."""
    run = enclosing_run(location) if location and location.exists() else None
    recorded = read_record(run).get("aquarius", {}).get("training") if run else None
    return {**training, **(recorded or {})}


def _is_place(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return key in _PATHS or (key in _PATHS_OR_HUB_NAMES and is_here(value))
