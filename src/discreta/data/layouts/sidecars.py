"""The layout of kohya, OneTrainer and img2dataset: a caption file beside each image."""

import re
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from discreta.data.folders import CAPTION_SUFFIXES, Folder, is_note, stem
from discreta.data.layouts.reader import Reading, Survey, gather, splits_by_folder
from discreta.data.targets import CAPTIONS, Values
from discreta.errors import DiscretaError, first_few
from discreta.files import read_json, read_text

_LISTS = re.compile(r"(classes|notes?)\.txt", re.IGNORECASE)
_NUMBER = re.compile(r"-?(?:\d+(?:\.\d*)?|\.\d+)(?:e-?\d+)?")
_FILES_TRIED = 200


def caption_files(folder: Folder, survey: Survey) -> Reading | None:
    """`x.txt` or `x.caption` beside `x.jpg`, with a caption on each line; or else `x.json`."""
    if not (files := folder.all_files(CAPTIONS.suffixes)):
        return None
    if not survey.config.legacy_layouts:
        _refuse_boxes(folder, files)
    texts = {_key(file): file for file in files}
    present = {key[key.rindex(".") :] for key in texts}
    suffixes = [suffix for suffix in CAPTIONS.suffixes if suffix in present]

    def find(image: str) -> str | None:
        whole = normalize("NFC", image)
        for suffix in suffixes:
            if file := texts.get(whole + suffix) or texts.get(whole.rpartition(".")[0] + suffix):
                return file
        return None

    beside = {image: find(image) for image in folder.all_images()}
    paired = list(filter(None, beside.values()))
    are_texts = any(file.lower().endswith(CAPTION_SUFFIXES) for file in paired)
    if not are_texts and not any(map(_has_caption, paired[:100])):
        return None
    _refuse_strays(folder, files, paired, survey)
    values = {image: _captions(file) if file else () for image, file in beside.items()}
    if not survey.config.legacy_layouts:
        boxes = (beside[image] for image, lines in values.items() if _are_boxes(lines, sure=True))
        if file := next(boxes, None):
            raise _boxes(file)
    splits = splits_by_folder(values, folder.prefix, CAPTIONS)
    layout = f"a caption file ({Path(paired[0]).suffix}) beside each image"
    return Reading(layout, gather(values, splits, folder.path, CAPTIONS, folder.path), paired)


def _are_boxes(lines: Sequence[str], sure: bool = False) -> bool:
    """Whether each line is a class and coordinates. Without a fraction, one cannot be `sure`."""
    for line in lines:
        words = line[:400].replace(",", " ").split()[:12]
        numbers = list(filter(_NUMBER.fullmatch, words))
        if len(words) < 5 or len(words) - len(numbers) > 1:
            return False
        if not any("." in number or (not sure and len(number) > 1) for number in numbers[1:]):
            return False
    return bool(lines)


def _boxes(file: str) -> DiscretaError:
    return DiscretaError(
        f"{file}: its lines are bounding boxes or outlines for object detection, as YOLO has "
        "them, and are no captions. Add a metadata.jsonl with the columns file_name and text, or "
        "put captions in place of these files"
    )


def _refuse_boxes(folder: Folder, files: list[str]) -> None:
    """Raise if most of the files that are named as images hold boxes, also under `labels/`."""
    texts = [file for file in files if file.lower().endswith(".txt")]
    pictures = set(map(stem, folder.all_images())) if texts else set()
    texts = [file for file in texts if stem(file) in pictures]
    found = {file: _captions(file) for file in texts[:: len(texts) // _FILES_TRIED + 1]}
    boxes = [file for file, lines in found.items() if _are_boxes(lines)]
    if 2 * len(boxes) > sum(map(bool, found.values())):
        raise _boxes(boxes[0])


def _key(name: str) -> str:
    """Return one spelling of a file's name. macOS decomposes accents, and editors do not."""
    start, dot, suffix = normalize("NFC", name).rpartition(".")
    return start + dot + suffix.lower()


def _captions(file: str) -> Values:
    if file.lower().endswith(".json"):
        return CAPTIONS.of_record(read_json(Path(file)))
    return CAPTIONS.clean(read_text(file).split("\n"))


def _has_caption(file: str) -> bool:
    """A JSON file beside an image is as often an annotation tool's, in any encoding."""
    try:
        return bool(_captions(file))
    except DiscretaError:
        return False


def _refuse_strays(folder: Folder, files: list[str], paired: list[str], survey: Survey) -> None:
    if not (others := set(files).difference(paired)):
        return
    stems = {_key(file.rpartition(".")[0]) for file in paired}
    seconds = {file for file in others if _key(file.rpartition(".")[0]) in stems}
    survey.reasons.update(dict.fromkeys(seconds, "its image has another caption file"))
    explained = survey.reasons.keys()  # the seconds, and what may list splits
    texts = (file for file in others - explained if file.lower().endswith(CAPTION_SUFFIXES))
    if stray := sorted(f for f in texts if not is_note(f) and not _LISTS.fullmatch(Path(f).name)):
        raise DiscretaError(
            f"{folder.path}: {len(stray):,} captions have no image: {first_few(stray)}"
        )
