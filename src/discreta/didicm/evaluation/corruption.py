"""Corruptions at test time alone: a trained model meets other damage than it learned from."""

from collections.abc import Mapping
from dataclasses import replace

from discreta.config import Overrides, as_config, chosen_keys
from discreta.didicm.config import Config, DegradeSection
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import CROSS_VALIDATION, Splits
from discreta.didicm.prediction.classifier import Classifier
from discreta.errors import DiscretaError

Corruption = Mapping[str, float | None]
"""Dotted `degrade` keys, which take the place of a run's own."""


def read_corruption(overrides: Overrides) -> dict[str, float | None]:
    keys = chosen_keys(as_config(Config, None, overrides))
    if others := [key for key in keys if not key.startswith("degrade.")]:
        known = ", ".join(f"degrade.{name}" for name in DegradeSection.model_fields)
        raise DiscretaError(f"'{others[0]}' is no corruption; those are {known}")
    return keys


def check_corruption(corruption: Corruption, config: Config, splits: Splits | None = None) -> None:
    """Raise unless the model of `config` can be scored so, on the final split of `splits`."""
    size = Preprocessing.of(config).size
    if (side := corruption.get("degrade.resolution")) and side > size:
        raise DiscretaError(
            f"degrade.resolution={side} would have no effect: the model sees {size} px"
        )
    if corruption and splits and splits.final_name == CROSS_VALIDATION:
        raise DiscretaError(
            "a corruption needs images that the model has not learned from, and it is fitted on "
            "all of these; set data.validation_share when training, or give eval --data PATH"
        )


def corrupted(classifier: Classifier, corruption: Corruption) -> Classifier:
    """Return the classifier that damages labelled images so. Its calibration stays as it was."""
    return replace(classifier, config=classifier.config.updated(corruption))


def described(corruption: Corruption) -> str:
    keys = " ".join(f"{key}={'null' if v is None else v}" for key, v in corruption.items())
    return f"Corrupted at test time: {keys}. The weights and the calibration are the run's own."
