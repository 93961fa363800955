"""The four splits of a run, and which images each may hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from discreta.data.carving import carve
from discreta.data.content import content_of
from discreta.data.copies import Copies, without_leaks
from discreta.data.dataset import read_labelled, trainable
from discreta.data.digits import digits
from discreta.data.labelled import Labelled
from discreta.data.ranging import Setting, in_range
from discreta.data.summary import announced
from discreta.didicm.config import MAX_CLASSES, Config
from discreta.didicm.data.corrections import Corrections, corrected
from discreta.errors import DiscretaError
from discreta.randomness import Stream

CROSS_VALIDATION = "cross-validation"
_DEFAULT_SHARE = 0.1
_DEFAULT_MOST = 5000


@dataclass(frozen=True)
class Splits:
    train: Labelled
    validation: Labelled
    """Chooses the checkpoint. Only with a frozen backbone may it be empty."""
    calibration: Labelled
    """Fits the temperature and the prediction sets, and nothing else. It may be empty."""
    test: Labelled | None
    """Gives the final figures, and nothing else."""
    copies: Copies | None = None
    """None if they were not looked for."""
    corrections: Corrections = field(default_factory=Corrections)

    @property
    def final_name(self) -> str:
        if self.test is not None:
            return "test"
        return "validation" if self.validation else CROSS_VALIDATION

    @property
    def final(self) -> Labelled:
        return (self.validation or self.train) if self.test is None else self.test

    @property
    def parts(self) -> dict[str, Labelled]:
        """The splits that hold images, by name."""
        names = ("train", "validation", "calibration", "test")
        return {name: split for name in names if (split := getattr(self, name))}

    def fingerprint(self) -> str:
        return "-".join(s.fingerprint() for s in (self.train, self.validation, self.calibration))

    def __str__(self) -> str:
        sizes = (f"{len(split):,} {name}" for name, split in self.parts.items())
        return f"{len(self.train.classes):,} classes; images: {', '.join(sizes)}"


def make_splits(
    config: Config,
    given: Mapping[str, Labelled] | None = None,
    pixel_range: Setting = None,
    kept: np.ndarray | None = None,
) -> Splits:
    """Return the splits of `given`, or of the config's data, by default in its pixel range.

    Images with the digests `kept` are never carved out of training.
    """
    data = config.data
    source = data.path or "the data"
    found = dict(given or (announced(read_labelled(data.path, data)) if data.path else digits()))
    if (count := max(len(split.classes) for split in found.values())) > MAX_CLASSES:
        raise DiscretaError(
            f"{source}: {count:,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes, and not the images' names"
        )
    found = in_range(found, pixel_range or data.pixel_range)
    found, corrections = corrected(found, data.corrections, data.path)
    for split in found.values():
        content_of(split.images, data.cache_dir)
    if data.skip_damaged:
        found = {name: split.checked(skip_damaged=True) for name, split in found.items()}
    found = trainable(found, source, is_classifier=True)
    copies = None
    if data.find_copies and (given or data.path):  # the digits have none
        found, copies = without_leaks(found, data.cache_dir)
    train = found["train"]
    if data.ratio < 1:
        _, train = train.divide(1 - data.ratio, [config.seed, Stream.DATA_RATIO])

    frozen = config.model.frozen  # cross-validation then does the work of both carved splits
    default = 0.0 if frozen else min(_DEFAULT_SHARE, _DEFAULT_MOST / len(train))
    calibrating = default if data.calibration_share is None else data.calibration_share
    validating = 0.0 if "validation" in found else data.validation_share or default
    if validating + calibrating >= 1:
        raise DiscretaError("data.validation_share and data.calibration_share leave no training")
    found = carve(
        {**found, "train": train}, config.seed, validating, calibrating, int(validating > 0), kept
    )
    if not found["validation"] and not frozen:
        if kept is not None and np.isin(train.digests, kept).any():
            raise DiscretaError(
                f"{source}: the model of model.init_from has trained on every image that could be "
                "held out; add images or a val/ folder, or set data.carve_unseen=false for "
                "flattering figures"
            )
        raise DiscretaError(
            f"{source}: with one image in each class, not counting copies, none is left to "
            "validate on; add images or a val/ folder, raise data.ratio, "
            "or set data.find_copies=false"
        )
    train = _with_wrong_labels(found["train"], data.label_noise, config.seed)
    is_decided = corrections.earlier_labels(train) >= 0
    train = replace(train, labels=np.where(is_decided, found["train"].labels, train.labels))
    held_out = found["validation"], found["calibration"], found.get("test")
    return Splits(train, *held_out, copies, corrections)


def _with_wrong_labels(data: Labelled, share: float, seed: int) -> Labelled:
    if not share:
        return data
    generator = np.random.default_rng([seed, Stream.WRONG_LABELS])
    labels = data.labels.copy()
    wrong = generator.choice(len(data), round(share * len(data)), replace=False)
    labels[wrong] += generator.integers(1, len(data.classes), len(wrong))
    return replace(data, labels=labels % len(data.classes))
