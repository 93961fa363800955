"""A pipeline of diffusers' own, in a folder or on the hub, and its copy with a packed denoiser."""

import glob
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
import transformers
from torch import nn

from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.storage import packed_model
from discreta.aquarius.storage.families import family_named, keywords
from discreta.aquarius.storage.model_file import DENOISERS, FILE_NAME, INDEX, ModelFile
from discreta.aquarius.storage.streamed import load_encoder, needs_our_loader
from discreta.aquarius.storage.weight_files import Weights
from discreta.console import progress
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, copy_file, read_json, write_text
from discreta.hub import explanation, here_or_on_hub, is_hub_id

_OURS = packed_model.__name__
_NOTICES = ["LICEN[CS]E*", "NOTICE*"]
_MLX_FOLDERS = ("-packed-mflux", "-mlx-*")
# MLX's programs read no index, so that of Bonsai Image's MLX files need not be whole.
_BONSAI_FOLDER = "transformer-packed-mflux"
_BONSAI_INDEX = {
    "_class_name": "Flux2KleinPipeline",
    "is_distilled": True,
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "Qwen3ForCausalLM"],
    "tokenizer": ["transformers", "Qwen2TokenizerFast"],
    "transformer": ["diffusers", "Flux2Transformer2DModel"],
    "vae": ["diffusers", "AutoencoderKLFlux2"],
}


def takes(pipeline_class: type) -> str | None:
    """Return what a pipeline draws from: "text", "classes", or None for noise alone."""
    parameters = inspect.signature(pipeline_class.__call__).parameters
    if "prompt" in parameters:
        return "text"
    return "classes" if "class_labels" in parameters else None


@dataclass(frozen=True)
class StockPipeline:
    """On the hub, only the JSON files are fetched until a part is asked for."""

    name: str
    folder: Path
    index: dict[str, Any]
    _weights: dict[str, Weights] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def find(cls, name: PathLike) -> Self:
        folder = here_or_on_hub(name, ["*.json"])
        index = read_json(folder / INDEX) if (folder / INDEX).is_file() else {}
        if isinstance(index, dict) and (folder / _BONSAI_FOLDER).is_dir():
            index = _BONSAI_INDEX | {k: v for k, v in index.items() if v != [None, None]}
        if not index or not isinstance(index, dict):
            is_part = (folder.parent / INDEX).is_file()
            advice = "give the folder above it" if is_part else "save one with save_pretrained"
            raise DiscretaError(
                f"{name}: no whole pipeline of diffusers, with its {INDEX}; {advice}"
            )
        found = cls(str(name), folder, index)
        found._check()
        return found

    @property
    def kind(self) -> Any:
        """The pipeline's class."""
        return getattr(diffusers, str(self.index.get("_class_name")), None)

    @property
    def takes(self) -> str | None:
        return takes(self.kind)

    @property
    def parts(self) -> list[str]:
        expected = inspect.signature(self.kind.__init__).parameters
        entries = ((part, self.index.get(part)) for part in expected)
        return [part for part, entry in entries if isinstance(entry, list) and entry[0]]

    @property
    def denoiser(self) -> str:
        """The name of that part."""
        return next(part for part in self.parts if part in DENOISERS)

    @property
    def is_packed(self) -> bool:
        return self.index[self.denoiser][0] == _OURS

    def blueprint(self) -> Blueprint:
        """Return the denoiser's class and config, with no layer low-bit."""
        path = self._config(self.denoiser)
        config = read_json(path)
        try:
            family = family_named(self.index[self.denoiser][1], config)
            if family.model_class is diffusers.Transformer2DModel:
                family = family_named(_successor(config), config)
            return Blueprint(family, keywords(config, family), "float")
        except (DiscretaError, AttributeError) as error:
            raise DiscretaError(f"{path}: {first_line(error)}") from error

    def weights(self, part: str) -> Weights:
        if part not in self._weights:
            found = (self._weights_in(folder) for folder in self._folders(part))
            if (weights := next((x for x in found if x is not None), None)) is None:
                raise DiscretaError(f"{self.name}: the weights of its {part} are missing")
            if part == self.denoiser:  # early checkpoints name their attention's layers otherwise
                weights.rename(self.blueprint().skeleton()._fix_state_dict_keys_on_load)
            self._weights[part] = weights
        return self._weights[part]

    def files(self, part: str) -> list[Path]:
        return list(self._files(part))

    def load(self, device: torch.device, dtype: torch.dtype, **parts: Any) -> Any:
        """Return the pipeline. `parts` take the place of its own."""
        parts = {part: None for part, entry in self.index.items() if entry == [None, None]} | parts
        try:
            for part in self.parts:
                if part not in parts and (loaded := self._load_part(part, dtype)) is not None:
                    parts[part] = loaded
            return self.kind.from_pretrained(self.folder, dtype=dtype, **parts).to(device)
        except DiscretaError:
            raise
        except Exception as error:  # these libraries raise errors of many families
            raise DiscretaError(f"cannot load {self.name}: {explanation(error)}") from error

    def write(
        self, file: ModelFile, folder: Path, sampling: Mapping[str, Any] | None = None
    ) -> None:
        """Write this pipeline with `file` as its denoiser. `sampling` overrides its defaults."""
        index = {key: value for key, value in self.index.items() if key != "_name_or_path"}
        index[self.denoiser] = [_OURS, f"Packed{file.blueprint.family.model_class.__name__}"]  # type: ignore[union-attr]
        self._fetch(self.folder, _NOTICES)
        notices = [path for pattern in _NOTICES for path in self.folder.glob(pattern)]
        copies = {folder / path.name: path for path in notices if path.is_file()}
        for part in self.parts:
            if part != self.denoiser:
                copies |= {folder / part / name: path for path, name in self._files(part).items()}
            if self._needs_our_loader(part):
                index[part] = [_OURS, index[part][1]]
        for copy, path in progress(copies.items(), "copying the other parts"):
            if not copy.exists():
                copy_file(path, copy)
        chosen = {key: value for key, value in (sampling or {}).items() if value is not None}
        training = file.training | ({"sampling": chosen} if chosen else {})
        replace(file, training=training).write(folder / self.denoiser / FILE_NAME)
        write_text(folder / INDEX, json.dumps(index, indent=2) + "\n")

    def _check(self) -> None:
        if not (isinstance(self.kind, type) and issubclass(self.kind, diffusers.DiffusionPipeline)):
            raise DiscretaError(
                f"{self.name}: {self.index.get('_class_name')} is no pipeline of diffusers "
                f"{diffusers.__version__}, and Discreta runs no code from a model's folder"
            )
        denoisers = [part for part in self.parts if part.startswith(DENOISERS)]
        if len(denoisers) != 1 or denoisers[0] not in DENOISERS:
            raise DiscretaError(
                f"{self.name}: this takes a pipeline with one unet or transformer, and a "
                f"{self.kind.__name__} has {', '.join(self.parts)}"
            )
        for part in self.parts:
            if not isinstance(self._class(part), type):
                raise DiscretaError(
                    f"{self.name}: its {part} is {self.index[part]}, which is no class of "
                    "diffusers or transformers, and Discreta runs no code from a model's folder"
                )

    def _class(self, part: str) -> Any:
        library, name = str(self.index[part][0]), str(self.index[part][-1])
        known = {"diffusers": diffusers, "transformers": transformers, _OURS: packed_model}
        name = name.replace("CLIPFeatureExtractor", "CLIPImageProcessor")  # as diffusers does
        return getattr(
            known.get(library) or getattr(diffusers.pipelines, library, None), name, None
        )

    def _needs_our_loader(self, part: str) -> bool:
        is_text_encoder = part.startswith("text_encoder") and self.index[part][0] == "transformers"
        return is_text_encoder and needs_our_loader(self.weights(part))

    def _load_part(self, part: str, dtype: torch.dtype) -> Any:
        """Return a part that diffusers would not load as we do, or else fetch it."""
        self._files(part)
        stock = self._class(part)
        if not issubclass(stock, nn.Module):
            return None
        weights = self.weights(part)
        if self._needs_our_loader(part):
            return load_encoder(stock, weights, dtype, self.kind)
        if weights.variant is None:
            return None
        return stock.from_pretrained(weights.files[0].parent, variant=weights.variant, dtype=dtype)

    def _files(self, part: str) -> dict[Path, str]:
        """Fetch a part's files, and return them with their names in a copy."""
        if issubclass(self._class(part), nn.Module):
            weights = self.weights(part)
            configs = [self._config(part), *weights.files[0].parent.glob("*_config.json")]
            own = {path: path.name for path in configs if path.parent != self.folder}
            return {configs[0]: configs[0].name, **own, **weights.plain_names()}
        folder = self.folder / part
        self._fetch(folder, ["*"])
        # The earliest pipelines have a scheduler and a UNet alone, whose files lie at the top.
        paths = (
            folder.rglob("[!.]*") if folder.is_dir() else self.folder.glob(f"{part}_config.json")
        )
        names = {p: str(p.relative_to(folder if folder.is_dir() else self.folder)) for p in paths}
        if not (files := {path: name for path, name in sorted(names.items()) if path.is_file()}):
            raise DiscretaError(f"{self.name}: the files of its {part} are missing")
        return files

    def _folders(self, part: str) -> list[Path]:
        """Return where a part may lie."""
        patterns = (f"{part}{ending}" for ending in ("", *_MLX_FOLDERS))
        found = [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]
        return found or ([self.folder] if part == "unet" else [])

    def _config(self, part: str) -> Path:
        folders = self._folders(part)
        if part in self._weights:
            folders.insert(0, self._weights[part].files[0].parent)
        for path in (folder / "config.json" for folder in folders):
            if path.is_file():
                return path
        raise DiscretaError(f"{self.name}: the config.json of its {part} is missing")

    def _weights_in(self, folder: Path) -> Weights | None:
        return Weights.find(folder, lambda names: self._fetch(folder, [*map(glob.escape, names)]))

    def _fetch(self, folder: Path, patterns: list[str]) -> None:
        if is_hub_id(self.name):
            inside = folder.relative_to(self.folder)
            wanted = [INDEX, *((inside / pattern).as_posix() for pattern in patterns)]
            here_or_on_hub(self.name, wanted, revision=self.folder.parts[-self.name.count("/")])


def _successor(config: Mapping[str, Any]) -> str:
    """Early checkpoints of DiT and PixArt name a class that diffusers has since split."""
    names = {"ada_norm_zero": "DiT", "ada_norm_single": "PixArt"}
    return f"{names.get(config.get('norm_type', ''), '')}Transformer2DModel"
