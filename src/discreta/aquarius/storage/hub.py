"""Files on the Hugging Face hub: models that users have shared, and copies of encoders."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.storage.model_file import FILE_NAME, find_model_file
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, existing

_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)((?:/\w[^/]*)*)")
_ENCODERS = ("text_encoder/*", "vae/*")


def model_here_or_on_hub(path: PathLike, with_encoders: bool, **options: Any) -> Path:
    """Return the packed file that a path or a hub id leads to."""
    wanted = [FILE_NAME, f"model/{FILE_NAME}", "model_index.json"]
    location = find_model_file(path, here_or_on_hub(path, wanted, **options))
    if with_encoders and is_hub_id(path):  # only now, as a stock pipeline's would be gigabytes
        beside = [f"{folder}{part}" for folder in ("", "model/") for part in _ENCODERS]
        location = find_model_file(path, here_or_on_hub(path, [*wanted, *beside], **options))
    return location


def is_hub_id(path: PathLike) -> bool:
    """Whether this is `owner/name`, perhaps with a path inside, and `owner` is no folder here."""
    found = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    return found is not None and not Path(found[1]).exists()


def here_or_on_hub(path: PathLike, wanted: Sequence[str], **options: Any) -> Path:
    """Return a local path as it is. For a hub id, fetch the file, or the `wanted` in the folder."""
    options = {key: value for key, value in options.items() if value}
    if not is_hub_id(path):
        if "revision" in options:
            raise DiscretaError(f"{path}: a revision is for the hub, and this is a local path")
        return existing(path)
    owner, name, *parts = str(path).split("/")
    inside = glob.escape("/".join(parts))
    patterns = [inside, *(f"{inside}/{p}" for p in wanted)] if parts else list(wanted)
    try:
        root = huggingface_hub.snapshot_download(
            f"{owner}/{name}", allow_patterns=patterns, **options
        )
    except Exception as error:  # the hub's client raises errors of many families
        raise DiscretaError(
            f"{path}: no such file or folder, and it cannot be fetched from the Hugging Face hub "
            f"({first_line(error).rstrip('.')})"
        ) from error
    if not Path(root, *parts).exists():
        raise DiscretaError(f"{path}: the hub has no such file, nor {wanted[0]} in such a folder")
    return Path(root, *parts)


def local_copy(source: Source, folder: Path) -> Source:
    """Return an encoder from the hub as one in `folder`. It must have been loaded before."""
    owner, name, *parts = [*source.name.split("/"), ""]
    repository = f"{owner}/{name}".removesuffix("/")
    config = huggingface_hub.hf_hub_download(
        repository, "/".join([*parts[:-1], "config.json"]), revision=source.revision
    )
    files = Source(source.role, str(Path(config).parent.absolute()), "").files
    has_safetensors = any(file.suffix == ".safetensors" for file in files)
    folder.mkdir()
    for file in files:
        if file.suffix != ".bin" or not has_safetensors:
            (folder / file.name).symlink_to(file)
    return Source.find(source.role, str(folder))
