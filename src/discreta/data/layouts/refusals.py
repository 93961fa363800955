"""Saying what is wrong with a path that no reader recognises."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from discreta.data.folders import CAPTION_SUFFIXES, UNREADABLE_SUFFIXES, Folder, is_note, stem
from discreta.data.layouts.listings import candidates
from discreta.data.layouts.reader import IN_OUTPUT, Survey, Unused
from discreta.data.layouts.rows import row_values
from discreta.data.shards import parquet
from discreta.data.tables import TABLE_SUFFIXES
from discreta.data.targets import CAPTIONS, LABELS, Target
from discreta.errors import DiscretaError, first_few

_WORDS = re.compile(r"[^\W\d] [^\W\d]")
_CAPTION_KEY = re.compile(rb'"(captions?|text|prompt|sentences)"\s*:')


def no_labels(root: Path, folder: Folder, survey: Survey) -> DiscretaError:
    return _faulty_file(root, folder, survey, LABELS) or DiscretaError(
        f"{root}: its images have no labels. Put the images in one folder for each class, "
        "or list them in a labels.csv with the columns file and label"
    )


def no_captions(root: Path, folder: Folder, survey: Survey) -> DiscretaError:
    if root.is_file() or not folder.has_images:
        return _faulty_file(root, folder, survey, CAPTIONS) or DiscretaError(f"{root}: no images")
    images = list(folder.all_images())
    others = [
        f"{Path(file).name} ({survey.reasons[file]})" if file in survey.reasons else Path(file).name
        for file in folder.files((*TABLE_SUFFIXES, ".json", ".txt"))
    ]
    return DiscretaError(
        f"{root}: {len(images):,} images have no caption: {first_few(images, 3)}. Add "
        "metadata.jsonl, metadata.csv, a COCO captions file, or x.txt beside each x.jpg"
        + (f"; if {first_few(others, 3)} holds them, rename it" if others else "")
    )


def _faulty_file(
    root: Path, folder: Folder, survey: Survey, target: Target
) -> DiscretaError | None:
    """Return the fault of the table or shard that was most likely meant, if there is one."""
    if root.is_file():
        return _fault(str(root), survey, target)
    tables = (table for f in (folder, *folder.image_folders) for table in candidates(f))
    shards = chain(folder.all_files((".tar",)), folder.all_files((".parquet",)))
    if file := next(chain(tables, shards) if folder.has_images else shards, None):
        return _fault(file, survey, target)
    if folder.has_images:
        return None
    others = folder.all_files((".zip", ".tgz", ".gz", ".arrow", *UNREADABLE_SUFFIXES))
    advice = f"; unpack or convert {first_few(others, 3)} first" if others else ""
    return DiscretaError(f"{root}: no images found{advice}")


def _fault(file: str, survey: Survey, target: Target) -> DiscretaError:
    if file.lower().endswith(".tar"):
        usual = (
            f"no image in it has a {target.noun}, such as x{target.suffixes[0]} beside x.jpg. "
            "If it is an archive of folders, unpack it"
        )
        return DiscretaError(f"{file}: {survey.reasons.get(file, usual)}")
    if file.lower().endswith(".parquet"):
        return parquet.fault(file, target)
    if not file.lower().endswith(TABLE_SUFFIXES):
        return DiscretaError(f"{file}: expected a folder, a shard, or a table of {target.noun}s")
    table = survey.table(file)
    row_values(table, target)  # which raises for a table that is ambiguous
    return table.lacks(target.columns, target.noun)


def refuse_unread_captions(folder: Folder, unused: Sequence[Unused], survey: Survey) -> None:
    """Raise if a file seems to hold captions, for a template must never stand in for them."""
    files = [path for path, reason in unused if reason != IN_OUTPUT and not is_note(path)]
    files = [file for file in files if file.lower().endswith((*TABLE_SUFFIXES, *CAPTIONS.suffixes))]
    pictures = set(map(stem, folder.all_images())) if files else set()
    for file in files[:: len(files) // 100 + 1]:
        is_misplaced = file.lower().endswith(CAPTION_SUFFIXES) and stem(file) in pictures
        if is_misplaced or _holds_captions(file, survey):
            images = list(folder.all_images())
            raise DiscretaError(
                f"{folder.path}: {len(images):,} images have no caption: {first_few(images, 3)}. "
                f"If {file} holds them, make it a metadata.jsonl or metadata.csv with the columns "
                "file_name and text, or put x.txt beside each x.jpg; if not, move it away"
            )


def _holds_captions(file: str, survey: Survey) -> bool:
    if file.lower().endswith((".json", ".jsonl")):
        with Path(file).open("rb") as start:
            if _CAPTION_KEY.search(start.read(2**16)):
                return True
    if file.lower().endswith(CAPTION_SUFFIXES) and "caption" in Path(file).name.lower():
        return True
    try:
        table = survey.table(file)
    except DiscretaError:
        return False
    has_words = any(_WORDS.search(str(cells[0])) for cells in list(table.columns.values())[1:])
    is_metadata = stem(file).lower().startswith("metadata") and not row_values(table, LABELS)
    return (is_metadata and has_words) or bool(table.column(CAPTIONS.columns, "caption"))
