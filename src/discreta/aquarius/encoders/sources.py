"""Where a frozen model comes from: the Hugging Face hub, or a folder."""

import filecmp
import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, hf_hub_download

from discreta.data.folders import files_in
from discreta.errors import DiscretaError, first_few, first_line
from discreta.files import replacing
from discreta.randomness import borrowed_generators

T = TypeVar("T")
_MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model", ".tiktoken", ".jinja")


@dataclass(frozen=True)
class Source:
    role: str
    name: str
    """A hub name, which may go on to a subfolder, or an absolute path."""
    revision: str
    """The hub's commit, or the digest of the folder's files."""

    @classmethod
    def find(
        cls, role: str, name: str, revision: str | None = None, home: Path | None = None
    ) -> "Source":
        """Check that a model can be had. A stored name that starts with `./` lies in `home`."""
        folder = (home / name if home and name.startswith("./") else Path(name)).expanduser()
        is_path = name.startswith((".", "~", "/"))
        if not is_path and (home is not None or not folder.is_dir()):
            return cls(role, name, _hub_commit(role, name, revision))
        if not (folder / "config.json").is_file():
            raise DiscretaError(f"{folder}: no {role} here, for there is no config.json")
        digest = _digest(folder)
        if revision not in (None, digest):
            raise DiscretaError(
                f"{folder}: this {role} is damaged, or has changed since its revision was recorded"
            )
        return cls(role, str(folder.resolve()), digest)

    @property
    def files(self) -> list[Path]:
        """The files of a model in a folder; none for one on the hub."""
        return files_in(Path(self.name), _MODEL_FILES) if Path(self.name).is_absolute() else []

    def can_join(self, folder: Path) -> bool:
        """Return whether `copy_to` would lose nothing: `folder` holds no other model's files."""
        there = files_in(folder, _MODEL_FILES) if folder.is_dir() else []
        twins = [(file, Path(self.name, file.name)) for file in there]
        return all(twin.exists() and filecmp.cmp(file, twin, False) for file, twin in twins)

    def copy_to(self, folder: Path) -> None:
        if folder.is_dir() and _digest(folder) == self.revision:
            return
        for file in self.files:
            with replacing(folder / file.name) as scratch:
                shutil.copyfile(file, scratch)
        names = {file.name for file in self.files}
        for file in files_in(folder, _MODEL_FILES):  # of an encoder that was here before
            if file.name not in names:
                file.unlink()

    def load(self, loader: Any, **options: Any) -> Any:
        """Return `loader.from_pretrained(...)`."""
        name = self.name
        if not self.files:
            name, subfolder = _split(name)
            options |= {
                "revision": self.revision,
                **({"subfolder": subfolder} if subfolder else {}),
            }
        try:
            with borrowed_generators():  # some loaders first draw random weights
                return loader.from_pretrained(name, **options)
        except Exception as error:  # these libraries raise errors of many families
            message = f"cannot load the {self.role} '{self.name}': {first_line(error)}"
            raise DiscretaError(message) from error

    def load_weights(self, loader: Any, unused: tuple[str, ...] = (), **options: Any) -> Any:
        """Return a frozen model. One with weights missing would load at random, and is refused."""
        model, info = self.load(loader, output_loading_info=True, **options)
        missing = [k for k in info["missing_keys"] if set(unused).isdisjoint(k.split("."))]
        if missing:
            raise DiscretaError(
                f"the {self.role} '{self.name}' lacks {len(missing)} weights: "
                f"{first_few(sorted(missing), 3)}"
            )
        return model.eval().requires_grad_(False)


def offline_if_possible(load: Callable[[], T]) -> T:
    """Return `load()`, which may reach the hub only if it fails without it.

    transformers calls the hub even for a commit that it has cached whole.
    """
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        return load()
    except DiscretaError:
        pass
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    return load()


def _split(name: str) -> tuple[str, str]:
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _hub_commit(role: str, name: str, revision: str | None) -> str:
    repository, subfolder = _split(name)
    try:
        path = hf_hub_download(repository, "config.json", subfolder=subfolder, revision=revision)
    except Exception as error:  # the hub's client raises errors of many families
        raise DiscretaError(
            f"the {role} '{name}' is no folder here, and cannot be fetched from the Hugging Face "
            f"hub ({first_line(error).rstrip('.')}). Check the name and the network, or "
            "download it elsewhere and give its folder"
        ) from error
    return Path(path).parents[len(Path(subfolder).parts)].name


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in files_in(folder, _MODEL_FILES):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:32]}"
