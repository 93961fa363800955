"""The files by which diffusers knows a saved model, and finds the classes that open it."""

import json
from pathlib import Path

from discreta.aquarius.encoders.own_files import own_files
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.hub import model_here_or_on_hub
from discreta.aquarius.storage.model_file import FILE_NAME, INDEX, ModelFile
from discreta.files import check_replaceable, write_text

_CODE = '''"""Lets diffusers open this model. It needs the library Discreta."""

from discreta.aquarius.pipeline.for_diffusers import {}  # noqa: F401
'''
_CLASSES = {
    "_class_name": ["aquarius_pipeline", "SavedPipeline"],
    "loader": ["aquarius_loader", "Loader"],
}
_FILES = {
    INDEX: json.dumps(_CLASSES, indent=2) + "\n",
    "aquarius_pipeline.py": _CODE.format("SavedPipeline"),
    "loader/aquarius_loader.py": _CODE.format("Loader"),
}


def write_pipeline(encoders: FrozenEncoders, file: ModelFile, folder: Path) -> list[Path]:
    """Write a model folder and its index, and return all their files."""
    missing = [name for name in _FILES if not _is_there(folder, name)]
    check_replaceable(*(folder / name for name in missing))
    encoders.write_folder(file, folder)
    for name in missing:
        write_text(folder / name, _FILES[name])
    copies = [path for part in encoders.local for path in own_files(folder / part)]
    return [folder / FILE_NAME, *copies, *(folder / name for name in _FILES)]


def whole_folder(folder: Path) -> Path:
    """Return the folder, with all its files if it is a commit in the hub's cache.

    diffusers fetches only weights that have its own names, and no tokenizer beside its encoder.
    """
    repository = folder.parent.parent
    if folder.parent.name != "snapshots" or not repository.name.startswith("models--"):
        return folder
    name = repository.name.removeprefix("models--").replace("--", "/")
    options = {"revision": folder.name, "cache_dir": repository.parent}
    return model_here_or_on_hub(name, with_encoders=True, **options).parent


def _is_there(folder: Path, name: str) -> bool:
    return (folder / name).is_file() and (folder / name).read_bytes() == _FILES[name].encode()
