"""From prompts to images: the pipeline, what it can be called with, and how it takes its steps.

It imports `storage`, `encoders`, `config` and the method's folders.
"""

from discreta.aquarius.pipeline.prompts import EncodedPrompts
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline, picture_size

__all__ = ["AquariusPipeline", "EncodedPrompts", "picture_size"]
