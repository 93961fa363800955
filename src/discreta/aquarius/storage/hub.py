"""Models that users have shared on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from discreta.aquarius.storage.model_file import (
    DENOISERS,
    FILE_NAME,
    INDEX,
    find_model_file,
    packed_denoiser,
)
from discreta.files import PathLike
from discreta.hub import here_or_on_hub, is_hub_id

_ENCODERS = ("text_encoder/*", "vae/*")
_DENOISER = [f"{folder}{part}/{FILE_NAME}" for folder in ("", "model/") for part in DENOISERS]
_WANTED = [FILE_NAME, f"model/{FILE_NAME}", INDEX, f"model/{INDEX}", *_DENOISER]


def packed_pipeline(path: PathLike) -> Path | None:
    """Return the folder of a pipeline of diffusers with a packed denoiser, if `path` is one."""
    if (denoiser := packed_denoiser(root := here_or_on_hub(path, _WANTED))) is None:
        return None
    folder = denoiser.parents[1]
    here_or_on_hub(path, [(folder.relative_to(root) / "*").as_posix()])
    return folder


def model_here_or_on_hub(path: PathLike, with_encoders: bool, **options: Any) -> Path:
    """Return the packed file that a path or a hub id leads to.

    Without encoders, that may be the denoiser of a pipeline of diffusers.
    """
    root = here_or_on_hub(path, _WANTED, **options)
    location = (not with_encoders and packed_denoiser(root)) or find_model_file(path, root)
    if with_encoders and is_hub_id(path):  # only now, as a stock pipeline's would be gigabytes
        beside = [f"{folder}{part}" for folder in ("", "model/") for part in _ENCODERS]
        location = find_model_file(path, here_or_on_hub(path, [*_WANTED, *beside], **options))
    return location
