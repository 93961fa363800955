"""What `sample` and the page draw with: one of our pipelines, or one of diffusers' own."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import is_peft_available
from PIL import Image

from discreta.aquarius.evaluation.duration import seconds_a_step
from discreta.aquarius.evaluation.evaluate import own_prompts
from discreta.aquarius.pipeline import stock
from discreta.aquarius.pipeline.requests import warn_of_new_size
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline, picture_size
from discreta.aquarius.storage.lora_file import find_lora, refuse_dora
from discreta.aquarius.storage.stock import takes
from discreta.aquarius.storage.weight_files import Weights
from discreta.console import duration, note, progress, warn
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike
from discreta.tensor_file import checksum

Settings = Mapping[str, Any]
"""A pipeline's keywords, such as `height` and `negative_prompt`. None stands for the default."""
_TILE_SIDE = 256
_LONG_SECONDS = 10
_LARGE_MEGABYTES = 100


class Painter(ABC):
    """Several threads may draw with one."""

    takes_text: bool
    factor: int
    """A picture's sides are multiples of this."""
    batch_size: int
    """How many pictures to draw unless the user says."""
    defaults: dict[str, Any]
    honoured: set[str]
    """The settings that may differ from their defaults."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.denoiser = stock.denoiser_of(pipeline)
        self.loras: list[dict[str, Any]] = []
        self.megabytes = sum(tensor.nbytes for tensor in self.denoiser.file.tensors.values()) / 1e6
        self._bar_options: dict[str, Any] = {}

    @abstractmethod
    def check(self, settings: Settings) -> None:
        """Raise for settings that it cannot honour, and warn of those that may draw badly."""

    @abstractmethod
    def check_texts(self, texts: Sequence[str]) -> tuple[int, str] | None:
        """Warn of what the encoder loses. If it refuses a text, return its place and the reason."""

    @abstractmethod
    def encode(self, texts: Sequence[str], negative: str | None) -> Any:
        """Return the prompts as `draw` takes them."""

    @abstractmethod
    def draw(
        self,
        prompts: Any,
        rows: Sequence[int],
        seeds: Sequence[int],
        settings: Settings,
        after_step: Callable[[], object],
    ) -> list[Image.Image]:
        """Draw these `rows` of the prompts. `after_step` may raise, to end the work there."""

    @abstractmethod
    def announce(self, prompts: Any, settings: Settings, pictures: int) -> None:
        """Say if the work will be long."""

    @abstractmethod
    def decode_in_tiles(self) -> None: ...

    def prepare(self) -> None:  # noqa: B027
        """Load what is otherwise loaded at first use, so that it fails now if it must."""

    def release_text_encoder(self) -> None:  # noqa: B027
        """Free its memory, if it takes much."""

    def draw_shown(
        self, prompts: Any, rows: Sequence[int], seeds: Sequence[int], settings: Settings
    ) -> list[Image.Image]:
        """Draw, with a bar in the terminal."""
        steps = self.filled(settings)["num_inference_steps"]
        with progress(None, "sampling", total=steps, **self._bar_options) as bar:
            return self.draw(prompts, rows, seeds, settings, bar.update)

    def examples(self) -> list[str]:
        return []

    def encoder_identities(self) -> list[Any]:
        return []

    def filled(self, settings: Settings) -> dict[str, Any]:
        return self.defaults | {key: value for key, value in settings.items() if value is not None}

    def recorded(self, settings: Settings) -> dict[str, Any]:
        """Return the keywords with which the pipeline itself draws the same."""
        return self.filled(settings)

    def add_loras(self, loras: Sequence[tuple[str, float]]) -> None:
        """Load each LoRA, by its file, folder or hub id, and make all active with their weights."""
        names = [f"lora_{number}" for number in range(len(loras))]
        for name, (source, weight) in zip(names, loras, strict=True):
            path = find_lora(source)
            self._load_lora(path, name)
            digest = checksum(Weights([path], None, None))[:16]
            self.loras.append({"file": path.name, "digest": digest, "weight": weight})
        if loras:
            self._set_adapters(names, [weight for _, weight in loras])

    def _load_lora(self, path: Path, name: str) -> None:
        self.denoiser.load_lora_adapter(path, adapter_name=name)

    def _set_adapters(self, names: list[str], weights: list[float]) -> None:
        self.denoiser.set_adapters(names, weights)


def open_painter(path: PathLike, backend: str, device: str, **encoders: str | None) -> Painter:
    """`encoders` name other copies of an Aquarius model's `text_encoder` and `vae`."""
    given: dict[str, Any] = {part: name for part, name in encoders.items() if name}
    if (pipeline := stock.open_stock(path, backend, device)) is None:
        return OwnPainter(AquariusPipeline.from_pretrained(path, backend, device=device, **given))
    if given:
        raise DiscretaError(f"{path} has its own {min(given)}, and takes no other here")
    return StockPainter(pipeline)


class OwnPainter(Painter):
    pipeline: AquariusPipeline
    batch_size = 4

    def __init__(self, pipeline: AquariusPipeline) -> None:
        super().__init__(pipeline)
        pipeline.set_progress_bar_config(disable=True)
        own = pipeline.settings
        self.takes_text = pipeline.text_encoder.takes_text
        self.factor = pipeline.codec.factor
        self.defaults = {
            "negative_prompt": "",
            "height": own.height,
            "width": own.width,
            "num_inference_steps": own.sampling.steps,
            "solver": own.sampling.solver,
            "guidance_scale": own.sampling.guidance_scale,
            "guidance_interval": own.sampling.guidance_interval,
        }
        for_text = set() if self.takes_text else {"negative_prompt", "guidance_scale"}
        self.honoured = self.defaults.keys() - for_text

    def check(self, settings: Settings) -> None:
        size = picture_size(self.pipeline, settings.get("height"), settings.get("width"))
        warn_of_new_size(self.pipeline, *size)

    def check_texts(self, texts: Sequence[str]) -> tuple[int, str] | None:
        encoder = self.pipeline.text_encoder
        counts = encoder.warn_of_losses(texts)
        if max(counts, default=0) <= encoder.limit or encoder.settings.max_tokens:
            return None
        reason = f"has more than the {encoder.limit} tokens that the text encoder reads"
        return counts.index(max(counts)), reason

    def encode(self, texts: Sequence[str], negative: str | None) -> Any:
        return self.pipeline.encode_prompt(texts, negative, warn_of_losses=False)

    def draw(
        self,
        prompts: Any,
        rows: Sequence[int],
        seeds: Sequence[int],
        settings: Settings,
        after_step: Callable[[], object],
    ) -> list[Image.Image]:
        def callback(*_: Any) -> None:
            after_step()

        return self.pipeline(
            prompts[list(rows)],
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            callback_on_step_end=callback,
            **{key: value for key, value in settings.items() if key != "negative_prompt"},
        ).images

    def decode_in_tiles(self) -> None:
        self.pipeline.enable_vae_tiling(_TILE_SIDE)

    def prepare(self) -> None:
        self.pipeline.encode_prompt("")

    def release_text_encoder(self) -> None:
        self.pipeline.release_text_encoder()

    def announce(self, prompts: Any, settings: Settings, pictures: int) -> None:
        filled = self.filled(settings)
        height, width = filled["height"], filled["width"]
        scale = settings["guidance_scale"]
        seconds = seconds_a_step(self.pipeline, prompts[:1], height * width, guidance_scale=scale)
        steps = pictures * filled["num_inference_steps"]
        if seconds and seconds * steps > _LONG_SECONDS:
            note(
                f"sampling at {width} x {height} px will take roughly "
                f"{duration(seconds * steps)}: {steps:,} steps of {duration(seconds)}"
            )
            self._bar_options = {"delay": 0}

    def examples(self) -> list[str]:
        return own_prompts(self.pipeline.encoders.training)

    def encoder_identities(self) -> list[Any]:
        return [source.identity for source in self.pipeline.encoders.sources.values()]


class StockPainter(Painter):
    """The pipeline encodes the text itself, and keeps its state in its scheduler as it draws."""

    batch_size = 1

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.takes_text = takes(type(pipeline)) is not None
        self.factor = stock.size_factor(pipeline)
        self.defaults = stock.defaults(pipeline)
        self.honoured = stock.honoured(pipeline)
        self._lock = threading.Lock()
        # A tokenizer too serves one thread at a time, and a check must not wait for a drawing.
        self._tokenizer, self._limit = copy.deepcopy(stock.main_tokenizer(pipeline))
        self._tokenizer_lock = threading.Lock()
        if hasattr(pipeline, "encode_prompt"):
            vars(pipeline)["encode_prompt"] = _remembering(pipeline.encode_prompt)

    def check(self, settings: Settings) -> None:
        self.recorded(settings)

    def recorded(self, settings: Settings) -> dict[str, Any]:
        return stock.keywords(self.pipeline, settings)

    def check_texts(self, texts: Sequence[str]) -> tuple[int, str] | None:
        stock.subject(self.pipeline, [text for text in texts if text])
        with self._tokenizer_lock:
            for text in texts if self._tokenizer is not None else ():
                if stock.token_count(self._tokenizer, text) > self._limit:
                    warn(f"the text is cut to {self._limit} tokens: {text[:60]!r}…")
        return None

    def encode(self, texts: Sequence[str], negative: str | None) -> Any:
        return list(texts)

    def draw(
        self,
        prompts: Any,
        rows: Sequence[int],
        seeds: Sequence[int],
        settings: Settings,
        after_step: Callable[[], object],
    ) -> list[Image.Image]:
        texts = [prompts[row] for row in rows]
        with self._lock:
            return stock.draw(self.pipeline, texts, seeds, after_step, **settings)

    def announce(self, prompts: Any, settings: Settings, pictures: int) -> None:
        if self.megabytes > _LARGE_MEGABYTES:
            size = "{width} x {height} px, in {num_inference_steps} steps"
            note(f"sampling at {size.format_map(self.filled(settings))}")
            self._bar_options = {"delay": 0}

    def decode_in_tiles(self) -> None:
        vae = getattr(self.pipeline, "vae", None)
        if vae is not None and hasattr(vae, "tile_latent_min_size"):
            vae.tile_latent_min_size = _TILE_SIDE // stock.vae_factor(self.pipeline)
            vae.tile_sample_min_size = _TILE_SIDE
        if vae is not None and hasattr(vae, "use_tiling"):
            vae.enable_tiling()

    def _load_lora(self, path: Path, name: str) -> None:
        """The pipeline's own method knows more formats, and text encoders, but needs peft."""
        try:
            return super()._load_lora(path, name)
        except DiscretaError as error:
            if not hasattr(self.pipeline, "load_lora_weights"):
                raise
            if not is_peft_available():
                raise DiscretaError(f"{error}; for other formats, run: pip install peft") from None
        try:
            refuse_dora(path)
            self.pipeline.load_lora_weights(str(path.parent), name, weight_name=path.name)
        except Exception as error:  # it raises errors of many families
            raise DiscretaError(f"{path}: {first_line(error)}") from error
        if not any(name in names for names in self.pipeline.get_list_adapters().values()):
            raise DiscretaError(f"{path}: it holds nothing for this pipeline")

    def _set_adapters(self, names: list[str], weights: list[float]) -> None:
        is_whole = hasattr(self.pipeline, "set_adapters") and is_peft_available()
        (self.pipeline if is_whole else self.denoiser).set_adapters(names, weights)


def _remembering(encode: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the last two results, of a prompt and its negative: each may take as long as a step."""
    known: dict[str, Any] = {}

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
            return encode(*args, **kwargs)
        key = repr((args, kwargs))
        known[key] = known.pop(key) if key in known else encode(*args, **kwargs)
        for old in list(known)[:-2]:
            del known[old]
        return copy.deepcopy(known[key])

    return remembered
