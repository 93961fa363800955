"""The named streams of random numbers that one seed gives, and care of the global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """Each use of the seed draws from `[seed, stream, ...]`. Stored runs depend on the numbers."""

    WEIGHTS = 0
    AUGMENTATION = 1
    DROPOUT = 2
    DAMAGE = 3
    DATA_RATIO = 4
    VALIDATION_SPLIT = 5
    CALIBRATION_SPLIT = 6
    WRONG_LABELS = 7
    TRAINING_NOISE = 8
    VALIDATION_NOISE = 9
    ORDER = 101
    FOLDS = 102
    LIKELY_LABELS = 103
    REFERENCES = 104


def seed_globals(seed: int, stream: Stream, *counters: int) -> None:
    """Seed the CPU generators that torch, torchvision and timm draw from.

    They are the caller's, so use this inside `borrowed_generators` alone.
    """
    import torch  # reading data does without it

    state = int(np.random.SeedSequence([seed, stream, *counters]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.default_generator.manual_seed(state)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the global CPU generators back as they were, whatever is drawn or seeded inside."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
