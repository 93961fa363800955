"""COCO's captions: one JSON file of images and annotations."""

import re
from pathlib import Path

from discreta.data.folders import Folder, stem
from discreta.data.layouts.listings import the_one
from discreta.data.layouts.reader import Reading, Survey, gather, joined, splits_by_folder
from discreta.data.locating import locate
from discreta.data.split_names import by_split, split_in
from discreta.data.targets import CAPTIONS
from discreta.errors import DiscretaError, first_few
from discreta.files import read_json, read_text


def _json_files(folder: Folder) -> list[str]:
    places = [folder, *(sub for sub in folder.subfolders if sub.name.lower() == "annotations")]
    files = [file for place in places for file in place.files((".json",))]
    own = set(map(stem, folder.images())) if files else set()  # x.json beside x.jpg is no listing
    return [file for file in files if stem(file) not in own]


def splits(folder: Folder, survey: Survey) -> Reading | None:
    """COCO's own `captions_train2017.json` and `captions_val2017.json`, of the latest year."""
    files = {
        str(split_in(match[1])): file
        for file in _json_files(folder)
        if (match := re.fullmatch(r"captions_(train|val)\d*", stem(file).lower()))
    }
    return _by_split(files, folder, survey) if "train" in files else None


def single_file(folder: Folder, survey: Survey) -> Reading | None:
    """A captions file of any name, or one that is named after each split."""
    files = {stem(file): file for file in _json_files(folder) if _looks_like_coco(file)}
    named = {split: files[name] for split, name in by_split(files, folder.path).items()}
    if len(files) > 1 and "train" in named:
        return _by_split(named, folder, survey)
    file = the_one(list(files.values()), folder, survey)
    return from_coco(file, survey) if file else None


def _by_split(files: dict[str, str], folder: Folder, survey: Survey) -> Reading:
    parts = [(split, from_coco(file, survey)) for split, file in files.items()]
    return joined("COCO captions", parts, folder.path)


def _looks_like_coco(file: str) -> bool:
    text = read_text(file)
    return '"annotations"' in text and '"caption"' in text


def from_coco(file: str, survey: Survey) -> Reading:
    content, folder = read_json(Path(file)), Path(file).parent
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
    home = Folder(folder.parent if folder.name.lower() == "annotations" else folder)
    split, hints = stem(file).removeprefix("captions_"), [split_in(stem(file))] * len(names)
    places = ["", split, f"images/{split}", "images", *(sub.name for sub in home.all_subfolders)]
    files = locate(list(names.values()), hints, [home.prefix + p for p in places], home, file)
    paths = dict(zip(names, files, strict=True))
    captions: dict[str, list[str]] = {path: [] for path in files}
    for image_id, caption in annotations:
        captions[paths[image_id]].extend(CAPTIONS.clean(caption))
    values = {path: tuple(texts) for path, texts in captions.items()}
    survey.reasons[home.path] = "no captions file lists it"
    where = splits_by_folder(values, home.prefix, CAPTIONS)
    return Reading("COCO captions", gather(values, where, home.path, CAPTIONS, file), [file])
