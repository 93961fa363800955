"""Which images trained a model, so that no score compares its samples with them.

Those that trained its teacher, or the model that it started from, count too.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from discreta.aquarius.config import Config
from discreta.aquarius.data.splits import Splits, make_splits
from discreta.aquarius.migrations import CONVERSION
from discreta.console import note
from discreta.data.captioned import Captioned
from discreta.data.copies import copies_among
from discreta.errors import DiscretaError
from discreta.tensor_file import TensorFormat
from discreta.training.evaluating import splits_as_trained
from discreta.training.run_folder import enclosing_run, read_record

TRAINED_ON = TensorFormat("discreta.aquarius.trained_on")
FILE_NAME = "trained_on.safetensors"


@dataclass(frozen=True)
class Seen:
    """Training images, as far as they are known."""

    is_complete: bool
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    data: tuple[Captioned, ...] = ()
    """Those that can still be read, whose resized copies can then be told too."""

    def __or__(self, other: "Seen") -> "Seen":
        digests = np.union1d(self.digests, other.digests)
        return Seen(self.is_complete and other.is_complete, digests, self.data + other.data)


def record_training_images(run: Path, train: Captioned) -> None:
    """Keep the digests in the run, which then knows them wherever data and earlier runs go."""
    earlier = inherited(run, read_data=False)
    digests = {"digests": train.digests, "inherited": earlier.digests}
    tensors = {name: torch.tensor(values.view(np.int64)) for name, values in digests.items()}
    TRAINED_ON.write(run / FILE_NAME, tensors, {"knows_earlier_models": earlier.is_complete})


def trained_on(run: Path | None, splits: Splits | None) -> Seen:
    """Return a model's own training images, from its run's record and its data, if it has them."""
    recorded = _recorded(run, "digests")
    if splits is None:
        return recorded
    return Seen(True, recorded.digests, (splits.train,))


def inherited(run: Path | None, read_data: bool, later: Sequence[Path] = ()) -> Seen:
    """Return the images that trained a run's earlier models, and theirs in turn.

    `later` are the runs that led here, which a folder that was used again may lead back to.
    """
    if run is None:
        return Seen(False)
    lineage = [*later, run.resolve()]
    found = Seen(True)
    for model in _earlier_models(run):
        try:
            found |= _trained_earlier(model, read_data, lineage)
        except DiscretaError:  # it is gone, or damaged
            found |= Seen(False)
    recorded = _recorded(run, "inherited")
    return replace(found | recorded, is_complete=found.is_complete or recorded.is_complete)


def training_splits(training: Mapping[str, Any]) -> Splits:
    """Return the splits that trained a model, from what its file records of its run."""
    config = Config.from_stored(training.get("config", {}))
    fingerprint = training.get("data_fingerprint")
    return splits_as_trained(lambda: make_splits(config), fingerprint, config.data.path)


def without_seen(splits: Splits, seen: Seen) -> Splits:
    """Return `splits` with a final split that holds no training image, and no copy of one."""
    final = splits.final
    is_seen = np.isin(final.digests, seen.digests)
    for train in seen.data:
        is_seen |= copies_among(final, train, any_label=True) >= 0
    if not is_seen.any():
        return splits
    whose = "this model or one that it learned from"
    if is_seen.all():
        raise DiscretaError(
            f"all {len(final):,} images that the samples would be scored against trained {whose}, "
            "which would reward copying; give --data other images"
        )
    note(f"left out {is_seen.sum():,} of {len(final):,} images, which trained {whose}")
    labelled = splits.labelled and (splits.labelled[0], splits.labelled[1].subset(~is_seen))
    return replace(splits, final=final.subset(~is_seen), labelled=labelled)


def _trained_earlier(model: Path, read_data: bool, later: Sequence[Path]) -> Seen:
    run = enclosing_run(model)
    if run is None or run.resolve() in later:
        return Seen(False)
    splits = None
    if read_data:
        with suppress(DiscretaError):
            splits = training_splits(_training(run))
    return trained_on(run, splits) | inherited(run, read_data, later)


def _recorded(run: Path | None, name: str) -> Seen:
    if run is None or not (run / FILE_NAME).exists():
        return Seen(False)
    tensors, facts = TRAINED_ON.read(run / FILE_NAME)
    if name not in tensors:
        return Seen(False)
    is_complete = name == "digests" or facts["knows_earlier_models"]
    return Seen(is_complete, tensors[name].numpy().view(np.uint64).copy())


def _training(run: Path) -> Mapping[str, Any]:
    return read_record(run).get("aquarius", {}).get("training", {})


def _earlier_models(run: Path) -> list[Path]:
    if (state := run / "conversion.json").exists():  # its config names only its own copy
        return [Path(CONVERSION.read_json(state)["inputs"]["source"])]
    config = Config.from_stored(_training(run).get("config", {}))
    names = dict.fromkeys([config.model.init_from, config.teacher.path])
    return [Path(name).expanduser() for name in names if name]
