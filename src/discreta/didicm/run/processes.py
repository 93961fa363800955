"""A run's forward process: from the keys or the user's matrix, in the order of the classes."""

import re
from collections import Counter

import torch

from discreta.console import note
from discreta.didicm.config import DiffusionSection
from discreta.didicm.diffusion.rate_matrix import RateMatrix
from discreta.didicm.run.parts import ProcessSource
from discreta.errors import DiscretaError, first_few

# A hyphen after a letter or a digit joins, as in `grade-2` and `10-19`, and is no minus.
_NUMBER = re.compile(r"(?:(?<![^\W_])(?<!\d )-)?(?:\d+(?:\.\d+)?|(?<!\w)\.\d+)(?:[eE]-\d+)?")


def rate_matrix_of(
    keys: DiffusionSection, classes: list[str], source: ProcessSource | None
) -> RateMatrix | None:
    """Return the process with its rows in the order of `classes`, or None for the uniform one."""
    if keys.process == "uniform":
        if keys.order:
            raise DiscretaError("diffusion.order needs diffusion.process=ordinal, or process=...")
        return None
    order = _checked_order(keys.order, classes) if keys.order else None
    if source is None:
        order = order or _order_of_names(classes)
        note(f"the classes are ordered: {first_few(order, 12)}")
        process = RateMatrix.ordinal(len(classes))
    else:
        order = order or _order_of_rows(classes, callable(source))
        given = source(list(order)) if callable(source) else source
        process = given if isinstance(given, RateMatrix) else RateMatrix(given)
    if len(process.rates) != len(classes):
        raise DiscretaError(
            f"the rate matrix is for {len(process.rates):,} classes, and the data has "
            f"{len(classes):,}: {first_few(classes)}"
        )
    _check_pace(process, keys)
    places = [order.index(name) for name in classes]
    return RateMatrix(process.rates[places][:, places])


def by_number(classes: list[str]) -> list[str] | None:
    """Return the classes in the order of the numbers in their names, if those tell it."""
    numbers = {
        name: tuple(map(float, _NUMBER.findall(name.replace("\u2212", "-")))) for name in classes
    }
    has_comma = any(re.search(r"\d,\d", name) for name in classes)  # 1,500 has two readings
    if has_comma or not all(numbers.values()) or len(set(numbers.values())) < len(classes):
        return None
    return sorted(classes, key=numbers.__getitem__)


def _order_of_names(classes: list[str]) -> list[str]:
    if order := by_number(classes):
        return order
    raise DiscretaError(
        f"the names {first_few(classes)} have no numbers that tell their order; list them from "
        "the lowest to the highest, as in diffusion.order=[mild,moderate,severe]"
    )


def _order_of_rows(classes: list[str], sees_names: bool) -> list[str]:
    order = by_number(classes) or classes
    if order != classes and not sees_names:
        raise DiscretaError(
            f"the rate matrix's rows could follow the model's classes ({first_few(classes)}) or "
            f"their numbers ({first_few(order)}); list the rows' classes in diffusion.order"
        )
    return order


def _checked_order(order: list[str], classes: list[str]) -> list[str]:
    faults = {
        "names that are no classes": [name for name in order if name not in classes],
        "some classes twice": [name for name, count in Counter(order).items() if count > 1],
        "no place for": [name for name in classes if name not in order],
    }
    for fault, names in faults.items():
        if names:
            raise DiscretaError(
                f"diffusion.order has {fault}: {first_few([repr(name) for name in names])}; "
                f"list each of {first_few([repr(name) for name in classes])} once"
            )
    return order


def _check_pace(process: RateMatrix, keys: DiffusionSection) -> None:
    """The network learns from labels that move, and that have not all moved yet."""
    times = torch.tensor([keys.min_time, 1], dtype=torch.float64)
    first, last = (process.fastest * keys.noise.total_noise(times)).tolist()
    if first > 1:
        raise DiscretaError(
            f"the forward process is too fast: a label moves {first:.3g} times before training's "
            f"first time, {keys.min_time:g}; lower diffusion.min_time, or the rates"
        )
    if last < 0.5:
        raise DiscretaError(
            f"the forward process is too slow: a label moves at most {last:.2g} times in all; "
            f"multiply the rates by about {1 / process.fastest:.2g}"
        )
