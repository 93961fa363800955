"""Which images trained a model, so that no score compares its samples with them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from discreta.aquarius.data.splits import Splits
from discreta.console import note
from discreta.data.captioned import Captioned
from discreta.data.copies import copies_among
from discreta.errors import DiscretaError
from discreta.tensor_file import TensorFormat

TRAINED_ON = TensorFormat("discreta.aquarius.trained_on")
FILE_NAME = "trained_on.safetensors"


def record_training_images(run: Path, train: Captioned) -> None:
    """Keep the images' digests in the run, which then knows them wherever the data goes."""
    digests = torch.from_numpy(train.digests.view(np.int64).copy())
    TRAINED_ON.write(run / FILE_NAME, {"digests": digests}, {})


def recorded_digests(run: Path | None) -> np.ndarray | None:
    if run is None or not (run / FILE_NAME).exists():
        return None
    return TRAINED_ON.read(run / FILE_NAME)[0]["digests"].numpy().view(np.uint64)


def without_seen(splits: Splits, train: Captioned | None, digests: np.ndarray | None) -> Splits:
    """Return `splits` with a final split that holds no training image, and no copy of one.

    `train` and `digests` are the model's training images, as far as either is still to be had.
    """
    final = splits.final
    is_seen = np.zeros(len(final), bool)
    if digests is not None:
        is_seen |= np.isin(final.digests, digests)
    if train is not None:
        is_seen |= copies_among(final, train, any_label=True) >= 0
    if is_seen.all():
        raise DiscretaError(
            f"all {len(final):,} images that the samples would be scored against trained this "
            "model, which would reward copying; give --data other images"
        )
    if is_seen.any():
        note(f"left out {is_seen.sum():,} of {len(final):,} images, which trained this model")
    labelled = splits.labelled and (splits.labelled[0], splits.labelled[1].subset(~is_seen))
    return replace(splits, final=final.subset(~is_seen), labelled=labelled)
