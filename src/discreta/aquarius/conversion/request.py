"""What `convert` is asked for: the source, the prompts and the config, all checked at once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from discreta.aquarius.config import Config, DiffusionSection, ModelSection, TrainSection
from discreta.aquarius.storage.model_file import FILE_NAME, INDEX
from discreta.aquarius.storage.pretrained import digest_of, fits_aquarius
from discreta.aquarius.storage.stock import StockPipeline
from discreta.aquarius.storage.stored import StoredModel
from discreta.config import chosen_keys, flatten
from discreta.data.captioned import clean_captions
from discreta.errors import DiscretaError
from discreta.files import existing, head, read_text
from discreta.hub import here_or_on_hub, is_hub_id
from discreta.tensor_file import checksum

SOURCE_DIGEST = "the source's digest"
_NOT_THE_USER_S: dict[str, Any] = {
    "output_dir": True,
    "text": True,
    "latents": True,
    "diffusion": DiffusionSection.model_fields.keys() - {"caption_dropout"},
    "model": ModelSection.model_fields.keys() - {"mode", "group_size", "gradient_checkpointing"},
    "teacher": {"path", "goal"},
}
_FOR_DRAWING = ("conversion.samples", "teacher.guidance_scale")


class _Train(TrainSection):
    steps: int | None = Field(None, ge=0)


class _Asked(Config):
    """A config in which `train.steps=0` leaves out the training."""

    train: _Train = _Train()


@dataclass(frozen=True)
class Request:
    name: str
    """The source's hub name or absolute path."""
    source: StockPipeline | StoredModel
    prompts: list[str]
    config: Config
    trains: bool

    @classmethod
    def check(
        cls, source: str, prompts: Path | None, recipe: str | None, overrides: Sequence[str]
    ) -> Self:
        config: Config = _Asked.load(recipe, overrides)
        if not (trains := config.train.steps != 0):
            config = config.updated({"train.steps": None})
        chosen = chosen_keys(config)
        for key, _ in flatten(config.model_dump(include=_NOT_THE_USER_S)):
            if key in chosen:
                raise DiscretaError(f"convert sets {key} itself, from the source or from --out")
        if config.model.mode == "float":
            raise DiscretaError("convert makes a model ternary or binary, and model.mode is float")
        if config.data.path and (prompts or chosen.keys() & set(_FOR_DRAWING)):
            raise DiscretaError(
                f"with data.path the teacher draws nothing, so --prompts, {_FOR_DRAWING[0]} and "
                f"{_FOR_DRAWING[1]} have no use"
            )
        if config.data.path:
            existing(config.data.path)
        lines = list(clean_captions(read_text(prompts).split("\n"))) if prompts else []
        if prompts and not lines:
            raise DiscretaError(f"{prompts}: there is no prompt in it; write one on each line")
        name = source if is_hub_id(source) else str(existing(source).resolve())
        request = cls(name, _open(name), lines or [""], config, trains)
        if prompts and not request.takes:
            raise DiscretaError(f"{source} is unconditional, and takes no --prompts")
        if request.takes == "text" and not (prompts or config.data.path):
            other = ", or data.path" if request.fits_aquarius else ""
            raise DiscretaError(
                f"{source} draws from text: give --prompts FILE, with a prompt on each line{other}"
            )
        if request.takes == "classes" and not prompts:
            return replace(request, prompts=_classes(request.source))
        return request

    @property
    def takes(self) -> str | None:
        """What the source draws from: "text", "classes" or nothing."""
        if isinstance(self.source, StockPipeline):
            return self.source.takes
        return "text" if self.source.encoders.settings.text.encoder else None

    @property
    def fits_aquarius(self) -> bool:
        return isinstance(self.source, StoredModel) or fits_aquarius(self.source)

    def inputs(self) -> dict[str, Any]:
        """Return what a resume may not change. This reads the whole source."""
        digest = hashlib.sha256("\n".join(self.prompts).encode()).hexdigest()[:16]
        data = self.config.data.path and str(existing(self.config.data.path).resolve())
        return {
            "source": self.name,
            SOURCE_DIGEST: self._source_digest(),
            "the prompts' digest": digest,
            "data.path": data,
        }

    def _source_digest(self) -> str:
        if isinstance(self.source, StockPipeline):
            return digest_of(self.source)
        encoders = [source.revision for source in self.source.encoders.sources.values()]
        return checksum(self.source.packed().tensors, str(encoders))[:16]

    @property
    def asks_for_steps(self) -> bool:
        return not chosen_keys(self.config).keys().isdisjoint(("train.steps", "train.epochs"))


def _classes(source: Any) -> list[str]:
    """Return the numbers of all the classes that a pipeline draws."""
    labels = source.index.get("id2label") or range(source.blueprint().config["num_embeds_ada_norm"])
    return [str(number) for number in labels]


def _open(name: str) -> StockPipeline | StoredModel:
    found = here_or_on_hub(name, ["*.json"])
    if (found / INDEX).is_file() and not (found / FILE_NAME).is_file():
        if (pipeline := StockPipeline.find(name)).is_packed:
            raise DiscretaError(f"{name}: this pipeline's denoiser is packed already")
        return pipeline
    if is_hub_id(name) or b"_class_name" in head(found / "config.json") or found.suffix == ".ckpt":
        raise DiscretaError(
            f"{name}: convert takes a whole pipeline of diffusers, with its {INDEX}"
        )
    stored = StoredModel.open(name)
    if stored.has_user_network:
        raise DiscretaError(
            f"{name} holds your own network, which convert cannot build. Fine-tune it with "
            "aquarius.train(config, network=...), model.init_from and model.mode=ternary"
        )
    if stored.file.mode != "float":
        raise DiscretaError(f"{name}: this model is {stored.file.mode} already")
    return stored
