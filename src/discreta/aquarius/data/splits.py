"""The data of an Aquarius run: captioned images, or labelled ones and a caption template."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from discreta.aquarius.config import Config
from discreta.data.caption_layouts import read_captioned
from discreta.data.captioned import Captioned
from discreta.data.digits import tinted_digits
from discreta.data.label_layouts import read_labelled
from discreta.data.labelled import Labelled
from discreta.errors import DiscretaError, first_few

_VALIDATION_SHARE, _VALIDATION_MOST = 0.05, 500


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


def make_splits(config: Config, given: Mapping[str, Captioned] | None = None) -> Splits:
    """Return the splits of `given`, or of the config's data."""
    path, skip = config.data.path, config.data.skip_damaged
    captioned = dict(given or (read_captioned(path) if path else {}))
    labelled = {} if captioned else read_labelled(path) if path else tinted_digits()
    if "train" not in captioned | labelled:
        raise DiscretaError(f"{path or 'the data'}: there is no training split")
    if labelled:
        return _from_labels({k: v.checked(skip) for k, v in labelled.items()}, config)
    captioned = {name: split.checked(skip) for name, split in captioned.items()}
    train = captioned["train"]
    if "validation" not in captioned:
        order = np.random.default_rng([config.seed, 5]).permutation(len(train))
        count = min(
            _VALIDATION_MOST, max(min(2, len(train) - 1), round(_VALIDATION_SHARE * len(train)))
        )
        captioned["validation"] = train.subset(np.sort(order[: max(1, count)]))
        train = train.subset(np.sort(order[count:]))
    name = "test" if "test" in captioned else "validation"
    return Splits(train, captioned["validation"], name, captioned[name], None)


def _from_labels(found: dict[str, Labelled], config: Config) -> Splits:
    real, data = found["train"], config.data
    found = {k: v.matched_to(real.classes, f"{data.path}: the {k} split") for k, v in found.items()}
    if "validation" not in found:
        share = min(_VALIDATION_SHARE, _VALIDATION_MOST / len(real))
        carved, real = real.divide(share, [config.seed, 5], at_least=1)
        found["validation"] = carved or real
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
