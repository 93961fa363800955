"""A model's frozen parts, and how a folder or a single file carries them."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError

from discreta.aquarius.config import Config, PipelineConfig
from discreta.aquarius.encoders.codec import VaeCodec
from discreta.aquarius.encoders.own_files import Content, shareable_files
from discreta.aquarius.encoders.sources import Source
from discreta.aquarius.encoders.text import TextEncoder
from discreta.aquarius.lowbit.packed_file import ATTACHED
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.aquarius.storage.provenance import shareable, with_paths
from discreta.config import explain, merge
from discreta.errors import DiscretaError
from discreta.files import check_replaceable

# Each part's folder, with its role in messages and the section and key of its name.
PARTS = {"text_encoder": ("text encoder", "text", "encoder"), "vae": ("VAE", "latents", "vae")}
# A config cannot name a safety checker: it comes with the model that a run starts from.
_CARRIED = PARTS | {"safety_checker": ("safety checker", "safety", "checker")}


def read_settings(values: dict[str, Any] | None, path: Path) -> PipelineConfig:
    if values is None:
        raise DiscretaError(f"{path} holds a UNet alone, without encoders; use load_packed")
    upgraded = Config.upgraded(values, path)
    try:
        return PipelineConfig.model_validate(
            {k: upgraded[k] for k in upgraded.keys() & PipelineConfig.model_fields}
        )
    except ValidationError as error:
        raise DiscretaError(
            f"{path}: not a sound model: {explain(PipelineConfig, error)}"
        ) from None


@dataclass(frozen=True)
class FrozenEncoders:
    """Settings, with the encoders that they name found and verified."""

    settings: PipelineConfig
    sources: dict[str, Source]
    scratch: Any = None
    """The temporary folder of encoders that came inside a file. It lives as long as this does."""
    location: Path | None = None
    """The file that named them."""
    file_training: dict[str, Any] = field(default_factory=dict)

    @property
    def training(self) -> dict[str, Any]:
        """What the file records of its run, with the paths that only the run's folder keeps."""
        return with_paths(self.file_training, self.location)

    @classmethod
    def find(cls, file: ModelFile, path: Path, **names: str | None) -> Self:
        """Find the encoders of the file read from `path`, unless `names` has others for them."""
        settings, home, scratch = read_settings(file.pipeline, path), path.parent, None
        if attached := [key for key in file.tensors if key.startswith(ATTACHED)]:
            scratch = tempfile.TemporaryDirectory(prefix="discreta-")
            home = Path(scratch.name)
        for key in attached:
            part, _, name = key.removeprefix(ATTACHED).partition("/")
            if part not in _CARRIED or name != Path(name).name or not name.strip("."):
                raise DiscretaError(f"{path}: not a sound model: it holds a file named {key!r}")
            (home / part).mkdir(exist_ok=True)
            (home / part / name).write_bytes(file.tensors[key].view(torch.uint8).numpy().tobytes())
        sources = {}
        for part, (role, section, key) in _CARRIED.items():
            stored = getattr(settings, section)
            if other := names.get(part):
                sources[part] = Source.find(role, other)
            elif getattr(stored, key):
                sources[part] = Source.find(role, getattr(stored, key), stored.revision, home)
        return cls(settings, sources, scratch, path.absolute(), file.training)

    def described(self, beside: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the settings to store, with the parts in `beside` named by relative folders."""
        settings = {"version": Config.format.version, **self.settings.model_dump(mode="json")}
        return merge(settings, naming(self.sources, beside))

    @property
    def local(self) -> tuple[str, ...]:
        """The parts that are not on the hub."""
        return tuple(part for part, source in self.sources.items() if source.folder)

    def copy_encoders(self, folder: Path) -> None:
        for part in self.local:
            self.sources[part].copy_to(folder / part)

    def write_folder(self, file: ModelFile, folder: Path) -> None:
        """Write a model folder, with a copy of each local encoder."""
        check_replaceable(folder / FILE_NAME)
        self.copy_encoders(folder)
        self._handed_on(file, {}).write(folder / FILE_NAME)

    def write_file(self, file: ModelFile, path: Path, embed_encoders: bool = False) -> None:
        """Write one file, with the local encoders inside it, or with `embed_encoders` all."""
        encoders = self._fetched() if embed_encoders else self
        attached = {
            f"{ATTACHED}{part}/{name}": _as_tensor(content)
            for part in encoders.local
            for name, content in shareable_files(Path(encoders.sources[part].name))
        }
        encoders._handed_on(file, attached).write(path)

    def _handed_on(self, file: ModelFile, attached: dict[str, torch.Tensor]) -> ModelFile:
        """Return the file as it leaves this machine: it names nothing by a path."""
        own = {key: tensor for key, tensor in file.tensors.items() if not key.startswith(ATTACHED)}
        return replace(
            file,
            tensors=own | attached,
            pipeline=self.described(self.local),
            training=shareable(file.training),
        )

    def _fetched(self) -> Self:
        sources = dict(self.sources)
        for part in sources.keys() - self.local:
            # Loading fetches just those of a repository's files that the encoder needs.
            if part == "vae":
                VaeCodec(sources[part])
            else:
                TextEncoder(sources[part], self.settings.text, torch.device("cpu"))(["a picture"])
            sources[part] = sources[part].in_hub_cache()
        return replace(self, sources=sources)


def naming(sources: dict[str, Source], beside: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the config keys that name `sources`."""
    values = {}
    for part, source in sources.items():
        _, section, key = _CARRIED[part]
        name = f"./{part}" if part in beside else source.name
        values[section] = {key: name, "revision": source.revision}
    return values


def _as_tensor(content: Content) -> torch.Tensor:
    if isinstance(content, bytes):
        return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
    return torch.from_numpy(np.fromfile(content, np.uint8))
