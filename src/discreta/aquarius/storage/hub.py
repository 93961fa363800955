"""Models that users have shared on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from discreta.aquarius.storage.model_file import FILE_NAME, find_model_file
from discreta.files import PathLike
from discreta.hub import here_or_on_hub, is_hub_id

_ENCODERS = ("text_encoder/*", "vae/*")


def model_here_or_on_hub(path: PathLike, with_encoders: bool, **options: Any) -> Path:
    """Return the packed file that a path or a hub id leads to."""
    wanted = [FILE_NAME, f"model/{FILE_NAME}", "model_index.json"]
    location = find_model_file(path, here_or_on_hub(path, wanted, **options))
    if with_encoders and is_hub_id(path):  # only now, as a stock pipeline's would be gigabytes
        beside = [f"{folder}{part}" for folder in ("", "model/") for part in _ENCODERS]
        location = find_model_file(path, here_or_on_hub(path, [*wanted, *beside], **options))
    return location
