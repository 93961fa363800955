"""Recognising captioned data on disk: COCO JSON, a metadata table, or text files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from discreta.console import warn
from discreta.data.captioned import Captioned, clean_captions
from discreta.data.folders import IMAGE_SUFFIXES, by_split, files_in, subfolders, walk
from discreta.data.images import FileImages
from discreta.data.label_layouts import LABEL_COLUMNS
from discreta.data.tables import TABLE_SUFFIXES, locate, read_table
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, existing, read_json, read_text

CAPTION_COLUMNS = ("text", "caption", "prompt", "captions")
_LISTINGS = (".json", ".jsonl", *TABLE_SUFFIXES)
_METADATA = ("metadata.jsonl", "metadata.csv")


def read_captioned(path: PathLike) -> dict[str, Captioned]:
    """Return the data at `path` by split, or nothing if it has labels in place of captions."""
    root = existing(path).resolve()
    if root.is_file():
        return {"train": data} if (data := _from_listing(root)) else {}
    if "train" in (coco := _coco_splits(root)):
        return {split: _from_coco(file) for split, file in coco.items()}
    folders = by_split(subfolders(root))
    if "train" not in folders or _listing(root):
        return {"train": data} if (data := _from_folder(root)) else {}
    splits = {split: _from_folder(folder) for split, folder in folders.items()}
    if splits["train"] is None:
        return {}
    for split in [split for split, data in splits.items() if data is None]:
        warn(f"{folders[split]} has no captions, and is left out")
    return {split: data for split, data in splits.items() if data}


def _json_files(folder: Path) -> list[Path]:
    places = [folder, *(f for f in subfolders(folder) if f.name.lower() == "annotations")]
    return [file for place in places for file in files_in(place, (".json",))]


def _coco_splits(folder: Path) -> dict[str, Path]:
    """Return COCO's own captions_train2017.json and captions_val2017.json, of the latest year."""
    return {
        {"train": "train", "val": "validation"}[match[1]]: file
        for file in _json_files(folder)
        if (match := re.fullmatch(r"captions_(train|val)\d*", file.stem.lower()))
    }


def _listing(folder: Path) -> Path | None:
    found = [file for file in files_in(folder, _LISTINGS) if file.name.lower() in _METADATA]
    found = found or [file for file in _json_files(folder) if _looks_like_coco(file)]
    if len(found) > 1:
        raise DiscretaError(
            f"{folder}: {first_few([file.name for file in found])} could each hold the captions; "
            "give the path of the right one"
        )
    return found[0] if found else None


def _looks_like_coco(file: Path) -> bool:
    text = read_text(file)
    return '"annotations"' in text and '"caption"' in text


def _from_folder(folder: Path) -> Captioned | None:
    if listing := _listing(folder):
        return _from_listing(listing)
    files = list(walk(folder, (*IMAGE_SUFFIXES, ".txt")))
    images = [file for file in files if not file.lower().endswith(".txt")]
    texts = {file[:-4]: file for file in files if file.lower().endswith(".txt")}
    beside = {image: texts.get(image) or texts.get(image.rpartition(".")[0]) for image in images}
    if any(beside.values()):
        return _from_text_files(folder, beside, list(texts.values()))
    for file in files_in(folder, _LISTINGS):
        if _has_column(file, CAPTION_COLUMNS) or file.stem.lower().startswith("metadata"):
            raise DiscretaError(
                f"{folder}: {len(images):,} images have no caption: {first_few(images, 3)}. If "
                f"{file.name} holds them, rename it to metadata.jsonl or metadata.csv"
            )
    is_labelled = files_in(folder, TABLE_SUFFIXES) or len({Path(i).parent for i in images}) > 1
    if images and not is_labelled:
        others = [file.name for file in files_in(folder, _LISTINGS)]
        raise DiscretaError(
            f"{folder}: {len(images):,} images have no caption: {first_few(images, 3)}. Add "
            "metadata.jsonl, metadata.csv, a COCO captions file, or x.txt beside each x.jpg"
            + (f"; {first_few(others)} is none of these" if others else "")
        )
    return None


def _has_column(file: Path, names: tuple[str, ...]) -> bool:
    try:
        return any(column in names for column in read_table(file).columns)
    except DiscretaError:
        return False


def _from_text_files(folder: Path, beside: Mapping[str, str | None], texts: list[str]) -> Captioned:
    used = set(beside.values())
    notes = re.compile(r"readme|licen[sc]e|copying|notes?$|classes$", re.IGNORECASE)
    if stray := [text for text in texts if text not in used and not notes.match(Path(text).stem)]:
        raise DiscretaError(f"{folder}: {len(stray):,} captions have no image: {first_few(stray)}")
    captions = {
        image: list(clean_captions(read_text(Path(text)).split("\n"))) if text else []
        for image, text in beside.items()
    }
    return _assemble(folder, captions, folder)


def _from_listing(file: Path) -> Captioned | None:
    if file.suffix.lower() not in _LISTINGS:
        raise DiscretaError(f"{file}: expected a folder, or a .json, .jsonl or .csv of captions")
    if file.suffix.lower() == ".json":
        return _from_coco(file)
    table = read_table(file)
    columns = set(table.columns)
    if file.suffix != ".jsonl" and columns & {*LABEL_COLUMNS} and not columns & {*CAPTION_COLUMNS}:
        return None
    column = table.column(CAPTION_COLUMNS, "caption")
    # Under the conventional name a table speaks for its whole folder; another may be a selection.
    expected = walk(file.parent) if file.name.lower() in _METADATA else []
    captions: dict[str, list[str]] = defaultdict(list, {image: [] for image in expected})
    for row, image in zip(table.rows.values(), table.files(), strict=True):
        captions[image] += clean_captions(row.get(column))
    return _assemble(file.parent, captions, file)


def _from_coco(file: Path) -> Captioned:
    content = read_json(file)
    try:
        names = {str(image["id"]): image["file_name"].strip() for image in content["images"]}
        annotations = [(str(item["image_id"]), item["caption"]) for item in content["annotations"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise DiscretaError(
            f"{file}: not a COCO captions file, with images (id, file_name) and "
            f"annotations (image_id, caption): {error!r}"
        ) from error
    if stray := [image_id for image_id, _ in annotations if image_id not in names]:
        raise DiscretaError(
            f"{file}: {len(stray):,} captions have no image; their image_id is {first_few(stray)}"
        )
    root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    split = file.stem.removeprefix("captions_")
    places = [root, root / split, root / "images" / split, root / "images", *subfolders(root)]
    paths = dict(zip(names, locate(list(names.values()), places, file), strict=True))
    captions: dict[str, list[str]] = {path: [] for path in paths.values()}
    for image_id, caption in annotations:
        captions[paths[image_id]] += clean_captions(caption)
    return _assemble(root, captions, file)


def _assemble(root: Path, captions: Mapping[str, list[str]], source: Path) -> Captioned:
    """Return the images in sorted order, so that every layout of one data set trains alike."""
    files = sorted(captions)
    if not files:
        raise DiscretaError(f"{source}: no images found")
    if missing := [file for file in files if not captions[file]]:
        raise DiscretaError(
            f"{source}: {len(missing):,} images have no caption: {first_few(missing)}"
        )
    return Captioned(
        FileImages(root, files), np.arange(len(files)), [tuple(captions[file]) for file in files]
    )
