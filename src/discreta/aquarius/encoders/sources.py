"""Where a frozen model comes from: the Hugging Face hub, or a folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from discreta import hub
from discreta.aquarius.encoders.own_files import Content, digest, own_files, shareable_files
from discreta.aquarius.migrations import DIGESTED_BEFORE_VERSION_2
from discreta.data.folders import files_in
from discreta.errors import DiscretaError, first_few
from discreta.files import check_replaceable, remove, replacing
from discreta.randomness import borrowed_generators


@dataclass(frozen=True)
class Source:
    role: str
    name: str
    """A hub name, which may go on to a subfolder, or an absolute path."""
    revision: str
    """The hub's commit, or the digest of the folder's model, which a copy of it has too."""

    @classmethod
    def find(
        cls, role: str, name: str, revision: str | None = None, home: Path | None = None
    ) -> "Source":
        """Check that a model can be had. A stored name that starts with `./` lies in `home`."""
        if not (hub.is_path(name) if home else hub.is_here(name)):
            config = hub.hub_file(name, "config.json", f"the {role}", revision)
            depth = len(Path(hub.split_name(name)[1]).parts)
            return cls(role, name, config.parents[depth].name)
        folder = (home / name if home and name.startswith("./") else Path(name)).expanduser()
        if not (folder / "config.json").is_file():
            raise DiscretaError(f"{folder}: no {role} here, for there is no config.json")
        source = cls(role, str(folder.resolve()), digest(shareable_files(folder)))
        if revision and not source.is_at(revision):
            raise DiscretaError(
                f"{folder}: this {role} is damaged, or has changed since its revision was recorded"
            )
        return source

    @property
    def folder(self) -> Path | None:
        """None for a model on the hub."""
        return Path(self.name) if Path(self.name).is_absolute() else None

    @property
    def identity(self) -> str:
        """What tells it from any other model. Those in one repository share their commit."""
        return self.revision + ("" if self.folder else hub.split_name(self.name)[1])

    def is_at(self, revision: str) -> bool:
        """Return whether this is the model that was recorded with `revision`."""
        if revision == self.revision or not self.folder:
            return revision == self.revision
        files = files_in(self.folder, DIGESTED_BEFORE_VERSION_2)
        return revision == digest((file.name, file) for file in files)

    def in_hub_cache(self) -> "Source":
        """Return a model from the hub as one in a folder. It must have been loaded before."""
        config = hub.hub_file(self.name, "config.json", f"the {self.role}", self.revision)
        return Source.find(self.role, str(config.parent.absolute()))

    def copy_to(self, folder: Path) -> None:
        """Write the model's own files, in the form in which they may be handed on.

        They take the place of a model that Discreta put there, and never mix with another's.
        """
        before = own_files(folder)
        if before and digest(shareable_files(folder)) == self.revision:
            return
        ours = dict(shareable_files(Path(self.name)))
        others = [file for file in before if not _is_same(file, ours.get(file.name))]
        check_replaceable(*others)
        for file in others:
            remove(file)
        for name, content in ours.items():
            with replacing(folder / name) as scratch:
                if isinstance(content, bytes):
                    scratch.write_bytes(content)
                else:
                    shutil.copyfile(content, scratch)

    def load(self, loader: Any, **options: Any) -> Any:
        """Return `loader.from_pretrained(...)`."""
        name = self.name
        if not self.folder:
            name, subfolder = hub.split_name(name)
            options |= {"revision": self.revision} | ({"subfolder": subfolder} if subfolder else {})
        try:
            with borrowed_generators():  # some loaders first draw random weights
                return loader.from_pretrained(name, **options)
        except Exception as error:  # these libraries raise errors of many families
            message = f"cannot load the {self.role} '{self.name}': {hub.explanation(error)}"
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


def _is_same(file: Path, content: Content | None) -> bool:
    return content is not None and digest([("", file)]) == digest([("", content)])
