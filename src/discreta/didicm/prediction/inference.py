"""Running a network and its sampler over many images, a batch at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from discreta.console import progress
from discreta.data.decoding import to_image
from discreta.data.folders import expand
from discreta.data.images import FileImages
from discreta.data.labelled import Labelled
from discreta.devices import autocast, autocast_dtype
from discreta.didicm.data.preprocessing import Preprocessing, to_batches
from discreta.didicm.diffusion.samplers import Posterior, sample_cl, sample_cp, sample_full
from discreta.didicm.networks.conditioning import BayesHead, ScoreNetwork
from discreta.errors import DiscretaError
from discreta.training.loading import default_workers, load_each

if TYPE_CHECKING:
    from discreta.didicm.prediction.classifier import Classifier

# Each sampler, with the keywords that it alone takes.
_SAMPLERS: dict[str, tuple[Callable[..., Posterior], tuple[str, ...]]] = {
    "cp": (sample_cp, ("label_choice", "queries", "generator")),
    "cl": (sample_cl, ("particles", "generator")),
    "full": (sample_full, ()),
}


@dataclass(frozen=True)
class Inference:
    probs: np.ndarray
    """[N, K], before any temperature."""
    nfe: float
    skipped: dict[int, DiscretaError]
    """The images that have no row in `probs`, by their place, with the reason."""


def infer(
    model: Classifier,
    images: Any,
    batch_size: int | None = None,
    skip_unreadable: bool = False,
    observe: Callable[[Tensor, Tensor], object] | None = None,
) -> Inference:
    """Classify `Labelled` data, or any images that `to_image` reads, or folders of them.

    `observe` sees each batch's pixels, and what `encode` made of them.
    """
    if not isinstance(images, Labelled):
        images = _listed(images)
    skipped: dict[int, DiscretaError] = {}

    def features() -> Iterator[Tensor]:
        for pixels, values in encoded(
            model, images, batch_size, skipped if skip_unreadable else None
        ):
            if observe:
                observe(pixels, values)
            yield values

    return replace(classify(model, features(), len(images)), skipped=skipped)


def classify(model: Classifier, batches: Iterable[Tensor], most: int) -> Inference:
    """Sample from batches of what `encode` returned, which have at `most` so many rows."""
    probs = np.empty((most, len(model.classes)), np.float32)
    row = 0
    queries = 0.0
    for result in classify_each(model, batches):
        probs[row : row + len(result.probs)] = result.probs
        row += len(result.probs)
        queries += result.nfe * len(result.probs)
    return Inference(probs[:row], queries / max(1, row), {})


def classify_each(model: Classifier, batches: Iterable[Tensor]) -> Iterator[Inference]:
    """Yield each batch's result, for a caller that has no room for all [N, K] probabilities."""
    generator = torch.Generator().manual_seed(model.config.seed)
    for features in batches:
        result = posterior(model, features.to(device_of(model)), generator)
        if not result.probs.isfinite().all():
            raise DiscretaError("the model's output is not finite: its training has diverged")
        yield Inference(result.probs.cpu().numpy(), result.nfe, {})


def infer_each(model: Classifier, data: Labelled) -> Iterator[Inference]:
    return classify_each(model, (values for _, values in encoded(model, data)))


def encoded(
    model: Classifier,
    images: Any,
    batch_size: int | None = None,
    skipped: dict[int, DiscretaError] | None = None,
    description: str = "classifying",
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of prepared pixels, each with what `encode` makes of it.

    An image that cannot be read is an error, unless there is a `skipped` to enter it in.
    """
    if batch_size is not None and batch_size < 1:
        raise DiscretaError(f"the batch size must be positive, and is {batch_size}")
    device, preprocessing = device_of(model), Preprocessing.of(model.config)
    budget = 2**23 if device.type == "cuda" else 2**18  # pixels in a batch
    size = batch_size or max(1, min(512, budget // preprocessing.size**2))
    starts = range(0, len(images), size)
    on_disk = isinstance(images, Labelled) and isinstance(images.images, FileImages)
    workers = default_workers(on_disk and len(starts) > 4, device)
    if model.config.train.workers == 0:
        workers = 0
    with closing(load_each(_Pixels(images, preprocessing, size), starts, workers)) as batches:
        for _, (runs, errors) in zip(progress(starts, description), batches, strict=True):
            if skipped is not None:
                skipped |= errors
            elif errors:
                raise errors[min(errors)]
            for pixels in runs:
                yield pixels, encode(model, pixels)


def _listed(images: Any) -> list[Any]:
    """Return one image or several as a list, with each folder replaced by the images under it."""
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
    listed: list[Any] = []
    for image in [images] if is_one or hasattr(images, "read") else images:
        is_folder = isinstance(image, str | os.PathLike) and Path(image).expanduser().is_dir()
        listed += expand([image]) if is_folder else [image]
    return listed


def prediction_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the training's type on CUDA, and fp32 elsewhere, where 16 bits are seldom faster."""
    return autocast_dtype(device, precision) if device.type == "cuda" else torch.float32


@torch.no_grad()
def encode(model: Classifier, pixels: Tensor) -> Tensor:
    """Run the part of the network that sees no label, on prepared pixels [B, H, W, 3].

    Only this part may run in 16 bits, because the exact step subtracts nearly equal scores.
    """
    network, device = model.network, device_of(model)
    images = Preprocessing.of(model.config).normalize(pixels.to(device))
    with autocast(device, prediction_dtype(device, model.config.train.precision)):
        return (network.encode if isinstance(network, ScoreNetwork) else network)(images).float()


@torch.no_grad()
def posterior(
    model: Classifier,
    features: Tensor,
    generator: torch.Generator | None = None,
    trajectory: bool = False,
) -> Posterior:
    """Sample from what `encode` returned. Every step and particle reuses it."""
    result = _sample(model, features, generator, trajectory)
    if model.shares is None:
        return result
    # Bayes' rule, from the classes' shares in training to equal ones. The trajectory is as sampled.
    odds = result.probs / torch.from_numpy(model.shares).to(features.device)
    return replace(result, probs=odds / odds.sum(1, keepdim=True))


def _sample(
    model: Classifier, features: Tensor, generator: torch.Generator | None, trajectory: bool
) -> Posterior:
    network, config = model.network, model.config
    if config.model.objective == "cross_entropy" or not isinstance(network, ScoreNetwork):
        logits = network.logits(features) if isinstance(network, BayesHead) else features
        return Posterior(logits.softmax(1), 1, [], None)
    generator = generator or torch.Generator().manual_seed(config.seed)
    sampler, own = _SAMPLERS[config.sampler.method]
    settings = {**config.sampler.model_dump(), "generator": generator}
    return sampler(
        lambda rows, label, total_noise: network.score(features[rows], label, total_noise),
        features.shape[0],  # `len` would fix the batch size of an export
        len(model.classes),
        schedule=config.diffusion.noise,
        process=model.process,
        device=features.device,
        trajectory=trajectory,
        **{key: settings[key] for key in ("steps", "solver", "start", "spacing", "floor", *own)},
    )


def device_of(model: Classifier) -> torch.device:
    return next(model.network.parameters()).device


@dataclass(frozen=True)
class _Pixels:
    """Batches by their first index. Labelled data is an experiment's, and gets its damage."""

    images: Any
    preprocessing: Preprocessing
    size: int

    def __getitem__(self, start: int) -> tuple[list[Tensor], dict[int, DiscretaError]]:
        """Return the pixels of the readable images, by shape, and the others' errors."""
        pictures, errors = [], {}
        for index in range(start, min(start + self.size, len(self.images))):
            try:
                pictures.append(self._prepared(index))
            except DiscretaError as error:
                errors[index] = DiscretaError(str(error))  # a traceback would hold its pixels
        return to_batches(pictures), errors

    def _prepared(self, index: int) -> Image.Image:
        images, prepare = self.images, self.preprocessing
        if isinstance(images, Labelled):
            return prepare(images.load(index), int(images.rows[index]))
        return prepare(to_image(images[index], prepare.data.pixel_range, prepare.data.decoding))
