"""Layouts whose files each hold many images: IDX, and tar or parquet shards."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from discreta.data.folders import Folder
from discreta.data.idx import read_idx_splits
from discreta.data.layouts.reader import Reading, Survey, Unused
from discreta.data.shards import parquet, tar
from discreta.data.shards.images import Fetch, Sample, ShardImages
from discreta.data.split_names import split_in
from discreta.data.targets import LABELS, Target, Values
from discreta.errors import DiscretaError, first_few
from discreta.files import read_names

Samples = Callable[[str, Target], Iterator[Sample]]
FORMATS: dict[str, tuple[str, Samples, Callable[[], Fetch]]] = {
    ".tar": ("WebDataset tar shards", tar.samples, lambda: tar.fetch),
    ".parquet": ("parquet shards", parquet.samples, parquet.Cursor),
}
_ILLUSTRATIONS = 50  # more loose images than these are the data, and a shard is their archive


def idx_files(folder: Folder, survey: Survey) -> Reading | None:
    if not folder.files(("ubyte", "ubyte.gz")):
        return None
    splits = read_idx_splits(Path(folder.path))
    return Reading("IDX files", splits, [f"{folder.prefix}classes.txt"]) if splits else None


def shards(folder: Folder, survey: Survey) -> Reading | None:
    if not folder.all_files(tuple(FORMATS)):
        return None
    loose = len(list(islice(folder.all_images(), _ILLUSTRATIONS)))
    for suffix in FORMATS if loose < _ILLUSTRATIONS else ():
        files = _by_split(folder, folder.all_files((suffix,)), survey)
        reading = from_shards(files, folder, survey, strict=not loose)
        if reading and sum(map(len, reading.splits.values())) > loose:
            survey.reasons[folder.path] = "the images are read from the shards"
            return reading
    return None


def _by_split(folder: Folder, files: Sequence[str], survey: Survey) -> dict[str, list[str]]:
    named = defaultdict(list)
    for file in files:
        parts = file.removeprefix(folder.prefix).rpartition(".")[0].split("/")
        named[next(filter(None, map(split_in, reversed(parts))), "")].append(file)
    if "train" not in named and "" in named:
        named["train"] = named.pop("")
    survey.reasons.update(dict.fromkeys(named.pop("", []), "its name is not that of a split"))
    return named


def from_shards(
    files: dict[str, list[str]], home: Folder, survey: Survey, strict: bool = True
) -> Reading | None:
    """Read shards of one format, by split. Unless `strict`, a damaged first one is no shard."""
    if not files:
        return None
    first = (files.get("train") or min(files.values()))[0]
    layout, samples, fetcher = FORMATS[Path(first).suffix.lower()]
    if samples is tar.samples and survey.config.legacy_layouts:
        samples = tar.legacy_samples
    try:
        opening = list(samples(first, survey.target))
    except DiscretaError as error:
        if strict:
            raise
        survey.reasons[first] = str(error).removeprefix(f"{first}: ")
        return None
    if not any(sample.place and sample.values for sample in opening):
        return None
    _refuse_several_subsets(files.get("train", []), home)
    names, sources = _class_names(home) if survey.target is LABELS else ({}, [])
    images: dict[str, ShardImages] = defaultdict(lambda: ShardImages(home.path, fetcher()))
    values: dict[str, list[Values]] = defaultdict(list)
    dropped = []
    for named, shard in ((split, shard) for split in files for shard in files[split]):
        found = opening if shard == first else list(samples(shard, survey.target))
        if named != "train" and not any(sample.values for sample in found):
            survey.reasons[shard] = f"its images have no {survey.target.noun}s"
            continue
        sources.append(shard)
        for sample in found:
            # A split that was cut from the training shards may still say "train" in its rows.
            split = (sample.split or named) if named == "train" else named
            if sample.place and (sample.values or split != "test"):
                images[split].add(shard, sample.name, sample.place)
                values[split].append(names.get(sample.values, sample.values))
                if len(sample.values) == 1 and (sample.is_numbered or sample.values in names):
                    survey.numbered.update(values[split][-1])
            else:
                lack = survey.target.noun if sample.place else "image"
                dropped.append(Unused(f"{shard}/{sample.name}", f"the sample has no {lack}"))
    splits = {name: survey.target.split(images[name], values[name], home.path) for name in images}
    return Reading(layout, splits, sources, dropped)


def _class_names(home: Folder) -> tuple[dict[Values, Values], list[str]]:
    """Return the name of each class number, and the file that lists them."""
    for file in home.files(("classnames.txt", "classes.txt")):
        return {(str(number),): (name,) for number, name in enumerate(read_names(file))}, [file]
    return {}, []


def _refuse_several_subsets(shards: list[str], home: Folder) -> None:
    """The hub keeps each subset of a data set in a folder, and they often repeat the images."""
    named = (s for s in shards if s.endswith(".parquet") and split_in(s.removeprefix(home.prefix)))
    folders = sorted({re.sub(r"-part\d+$", "", str(Path(shard).parent)) for shard in named})
    if len(folders) > 1:
        raise DiscretaError(
            f"{home.path}: {first_few(folders)} each hold a training split; "
            "give the path of the right one"
        )
