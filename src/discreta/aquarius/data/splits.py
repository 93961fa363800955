"""The data of an Aquarius run: captioned images, or labelled ones and a caption template."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from discreta.aquarius.config import Config, DataSection
from discreta.data.captioned import Captioned
from discreta.data.carving import S, carve
from discreta.data.content import content_of
from discreta.data.copies import Copies, without_leaks
from discreta.data.dataset import read_captioned, read_pictures, trainable
from discreta.data.digits import tinted_digits
from discreta.data.labelled import Labelled
from discreta.data.ranging import Setting, in_range
from discreta.data.summary import announced
from discreta.errors import DiscretaError, first_few

_VALIDATION_SHARE = 0.05
_VALIDATION_MOST = 500


@dataclass(frozen=True)
class Splits:
    train: Captioned
    validation: Captioned
    """For the loss and the grids during training. Of a single image, it is that image."""
    final_name: str
    final: Captioned
    """The test split, or else the validation split."""
    labelled: tuple[Labelled, Labelled] | None
    """With labels: the real images that fit the judge, and those of `final`, which test it."""
    copies: Copies | None = None
    """None if they were not looked for."""

    def fingerprint(self) -> str:
        return f"{self.train.fingerprint()}-{self.validation.fingerprint()}"

    def whole(self) -> "Splits":
        """Return these splits for `--data`, where no image has trained the model."""
        if self.labelled or self.train.images is not self.final.images:
            return self
        rows = np.concatenate([self.train.rows, self.final.rows])
        everything = Captioned(self.train.images, rows, self.train.captions + self.final.captions)
        return replace(self, final_name="all", final=everything)

    def __str__(self) -> str:
        classes = f"{len(self.labelled[0].classes):,} classes; " if self.labelled else ""
        return f"{classes}images: {len(self.train):,} train, {len(self.validation):,} validation"


def make_splits(
    config: Config, given: Mapping[str, Captioned] | None = None, pixel_range: Setting = None
) -> Splits:
    """Return the splits of `given`, or of the config's data, by default in its pixel range."""
    data, path = config.data, config.data.path
    read = read_captioned if config.text.encoder else read_pictures
    found: Mapping[str, Any] = given or (announced(read(path, data)) if path else tinted_digits())
    found = in_range(found, pixel_range or data.pixel_range)
    for split in found.values():
        content_of(split.images, data.cache_dir)
    found = {name: split.checked(data.skip_damaged) for name, split in found.items()}
    found = trainable(found, path or "the data", is_classifier=False)
    copies = None
    if data.find_copies and (given or path):  # the digits have none
        found, copies = without_leaks(found, data.cache_dir)
    if isinstance(found["train"], Labelled):
        return replace(_from_labels(_with_validation(found, config.seed, 1), data), copies=copies)
    found = _with_validation(found, config.seed, 2)
    name = "test" if "test" in found else "validation"
    return Splits(found["train"], found["validation"], name, found[name], None, copies)


def _with_validation(given: Mapping[str, S], seed: int, at_least: int) -> dict[str, S]:
    share = min(_VALIDATION_SHARE, _VALIDATION_MOST / len(given["train"]))
    splits = carve(given, seed, share, at_least=at_least)
    return {**splits, "validation": splits["validation"] or splits["train"]}


def _from_labels(found: dict[str, Labelled], data: DataSection) -> Splits:
    real = found["train"]
    if unknown := [name for name in data.unseen_classes if name not in real.classes]:
        raise DiscretaError(f"data.unseen_classes: there is no class {first_few(unknown)}")
    seen = real.subset(~np.isin(real.labels, [real.classes.index(c) for c in data.unseen_classes]))
    if not seen:
        raise DiscretaError("data.unseen_classes leaves no class to train on")
    name = "test" if "test" in found else "validation"
    train, validation, final = (
        Captioned.from_labels(split, data.caption_template)
        for split in (seen, found["validation"], found[name])
    )
    return Splits(train, validation, name, final, (real, found[name]))
