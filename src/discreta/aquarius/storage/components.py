"""A model's frozen parts, and how a folder or a single file carries them."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError

from discreta.aquarius.config import Config, Settings
from discreta.aquarius.encoders.codec import VaeCodec
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder
from discreta.aquarius.storage.hub import local_copy
from discreta.aquarius.storage.model_file import ATTACHED, FILE_NAME, PACKED, ModelFile
from discreta.config import explain, merge
from discreta.errors import DiscretaError
from discreta.files import head, refuse_to_replace

MAX_ATTACHED_BYTES = 8_000_000  # a local encoder up to this size travels inside a packed file
# Each part's folder, with its role in messages and the section and key of its name.
_PARTS = {"text_encoder": ("text encoder", "text", "encoder"), "vae": ("VAE", "latents", "vae")}


def read_settings(values: dict[str, Any] | None, path: Path) -> Settings:
    if values is None:
        raise DiscretaError(f"{path} holds a UNet alone, without encoders; use load_packed")
    upgraded = Config.upgraded(values, path)
    try:
        return Settings.model_validate(
            {k: upgraded[k] for k in upgraded.keys() & Settings.model_fields}
        )
    except ValidationError as error:
        raise DiscretaError(f"{path}: not a sound model: {explain(Settings, error)}") from None


@dataclass(frozen=True)
class Components:
    """Settings, with the encoders that they name found and verified."""

    settings: Settings
    sources: dict[str, Source]
    scratch: Any = None
    """The temporary folder of encoders that came inside a file. It lives as long as this does."""

    @classmethod
    def find(cls, file: ModelFile, path: Path, **names: str | None) -> Self:
        """Find the encoders of the file read from `path`, unless `names` has others for them."""
        settings, home, scratch = read_settings(file.pipeline, path), path.parent, None
        if attached := [key for key in file.tensors if key.startswith(ATTACHED)]:
            scratch = tempfile.TemporaryDirectory(prefix="discreta-")
            home = Path(scratch.name)
        for key in attached:
            part, _, name = key.removeprefix(ATTACHED).partition("/")
            if part not in _PARTS or name != Path(name).name or not name.strip("."):
                raise DiscretaError(f"{path}: not a sound model: it holds a file named {key!r}")
            (home / part).mkdir(exist_ok=True)
            (home / part / name).write_bytes(file.tensors[key].view(torch.uint8).numpy().tobytes())
        sources = {}
        for part, (role, section, key) in _PARTS.items():
            stored = getattr(settings, section)
            if other := names.get(part):
                sources[part] = Source.find(role, other)
            elif getattr(stored, key):
                sources[part] = Source.find(role, getattr(stored, key), stored.revision, home)
        return cls(settings, sources, scratch)

    def described(self, beside: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the settings to store, with the parts in `beside` named by relative folders."""
        settings = {"version": Config.format.version, **self.settings.model_dump(mode="json")}
        return merge(settings, naming(self.sources, beside))

    @property
    def local(self) -> tuple[str, ...]:
        """The parts that are not on the hub."""
        return tuple(part for part, source in self.sources.items() if source.files)

    def copy_encoders(self, folder: Path) -> None:
        for part in self.local:
            self.sources[part].copy_to(folder / part)

    def write_folder(self, file: ModelFile, folder: Path) -> None:
        """Write a model folder, with a copy of each local encoder."""
        if PACKED.name.encode() not in head(folder / FILE_NAME, 2**24):
            others = [p for p in self.local if not self.sources[p].can_join(folder / p)]
            refuse_to_replace([*folder.glob(FILE_NAME), *(folder / part for part in others)])
        self.copy_encoders(folder)
        tensors, pipeline = _without_attachments(file), self.described(self.local)
        replace(file, tensors=tensors, pipeline=pipeline).write(folder / FILE_NAME)

    def write_file(self, file: ModelFile, path: Path, embed_encoders: bool = False) -> None:
        """Write one file. Small local encoders go inside it, or with `embed_encoders` all do."""
        with tempfile.TemporaryDirectory(prefix="discreta-") as scratch:
            parts = self._with_local_copies(Path(scratch)) if embed_encoders else self
            parts._write_file(file, path, math.inf if embed_encoders else MAX_ATTACHED_BYTES)

    def _with_local_copies(self, folder: Path) -> Self:
        sources = dict(self.sources)
        for part in sources.keys() - self.local:
            # Loading fetches just those of a repository's files that the encoder needs.
            if part == "vae":
                VaeCodec(sources[part])
            else:
                TextEncoder(sources[part], self.settings.text, torch.device("cpu"))(["a picture"])
            sources[part] = local_copy(sources[part], folder / part)
        return replace(self, sources=sources)

    def _write_file(self, file: ModelFile, path: Path, most_bytes: float) -> None:
        tensors, inside = _without_attachments(file), []
        for part, source in self.sources.items():
            # An encoder that came inside a file has no lasting path to be named by.
            is_passing = (
                self.scratch and Path(source.name).parent == Path(self.scratch.name).resolve()
            )
            if is_passing or 0 < sum(item.stat().st_size for item in source.files) <= most_bytes:
                inside.append(part)
                for item in source.files:
                    content = torch.from_numpy(np.fromfile(item, np.uint8))
                    tensors[f"{ATTACHED}{part}/{item.name}"] = content
        replace(file, tensors=tensors, pipeline=self.described(tuple(inside))).write(path)


def naming(sources: dict[str, Source], beside: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the config keys that name `sources`."""
    values = {}
    for part, source in sources.items():
        _, section, key = _PARTS[part]
        name = f"./{part}" if part in beside else source.name
        values[section] = {key: name, "revision": source.revision}
    return values


def _without_attachments(file: ModelFile) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in file.tensors.items() if not key.startswith(ATTACHED)}
