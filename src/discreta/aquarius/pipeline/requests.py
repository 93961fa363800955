"""What `sample` and the page check of a request for pictures, before they draw any."""

from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.console import warn
from discreta.errors import DiscretaError, first_few

SEEDS = 2**32
"""How many seeds give different noise: torch's generator on the CPU drops the higher bits."""


def seed_range(first: int, count: int) -> range:
    """Return the seeds of `count` pictures, none of which is a smaller seed in disguise."""
    if first >= SEEDS:
        raise DiscretaError(
            f"the seed must be at most {SEEDS - 1}, and is {first}; "
            f"to draw what that seed drew, use {first % SEEDS}"
        )
    if first + count > SEEDS:
        raise DiscretaError(
            f"{count:,} pictures from the seed {first} would pass the last seed, {SEEDS - 1}; "
            "choose a smaller seed"
        )
    return range(first, first + count)


def warn_of_new_size(pipeline: AquariusPipeline, height: int, width: int) -> None:
    settings = pipeline.settings
    data = pipeline.encoders.training.get("config", {}).get("data", {})
    if not settings.sizes and data.get("min_side"):
        return  # it trained in buckets, whose sizes it does not record
    learned = settings.sizes or [(settings.width, settings.height)]
    if (width, height) not in learned:
        sizes = first_few([f"{across} × {down}" for across, down in learned], 3)
        warn(f"this model learned to draw at {sizes} px, and may draw badly at {width} × {height}")
