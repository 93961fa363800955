"""Stable Diffusion's safety checker, which a model that was converted from it keeps."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from discreta.aquarius.encoders.codec import to_images
from discreta.aquarius.encoders.sources import Source


def save_checker(checker: Any, processor: Any, folder: Path) -> None:
    """The checker's config takes in the processor's, so that the two are one part."""
    checker.config.preprocessing = processor.to_dict()
    checker.save_pretrained(folder)


@dataclass
class SafetyChecker:
    source: Source

    @cached_property
    def _model(self) -> Any:
        from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

        return self.source.load_weights(StableDiffusionSafetyChecker)

    def __call__(self, pictures: Tensor) -> Tensor:
        """Return `pictures` [B, 3, H, W], from 0 to 1, with those that it flags made black."""
        model = self._model.to(pictures.device)
        processor = transformers.CLIPImageProcessor.from_dict(model.config.preprocessing)
        seen = processor(to_images(pictures), return_tensors="pt").pixel_values
        return model(clip_input=seen.to(pictures.device, model.dtype), images=pictures)[0]
