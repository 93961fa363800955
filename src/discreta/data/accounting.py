"""Which images, caption files and tables under a folder were not used, and why."""

from collections.abc import Iterator
from itertools import chain, compress

import numpy as np

from discreta.data.folders import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, Folder, is_note
from discreta.data.images import FileImages
from discreta.data.layouts.reader import IN_OUTPUT, Reading, Survey, Unused
from discreta.data.tables import TABLE_SUFFIXES
from discreta.data.targets import CAPTIONS

_A_MASK = "the mask of another image"
_ARCHIVES = (".zip", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
_SOURCES = (*TABLE_SUFFIXES, *CAPTIONS.suffixes, ".tar", ".arrow", ".cls")
_OTHER_KINDS = {
    UNREADABLE_SUFFIXES: "this format cannot be read; convert it to JPEG or PNG",
    _ARCHIVES: "a compressed archive; unpack it to use it",
    (".xlsx", ".xls", ".ods"): "a spreadsheet; save it as CSV to use it",
    _SOURCES: "the {noun}s come from {layout}",
}
_SUFFIXES = tuple(chain.from_iterable(_OTHER_KINDS))


def paths_of(images: object) -> Iterator[str]:
    return images.paths() if isinstance(images, FileImages) else iter(())


def unused_files(root: Folder, reading: Reading, survey: Survey) -> list[Unused]:
    images = chain.from_iterable(paths_of(split.images) for split in reading.splits.values())
    # Hashes take a tenth of the memory that a set of the paths would.
    used = np.sort(np.fromiter(map(hash, chain(reading.sources, images, [""])), np.int64))

    def visit(folder: Folder, outer: str, is_output: bool) -> Iterator[Unused]:
        outer = survey.reasons.get(folder.path, outer)
        files = folder.images_and_masks() + folder.files(_SUFFIXES)
        hashes = np.fromiter(map(hash, files), np.int64)
        is_unused = used[np.searchsorted(used, hashes) % len(used)] != hashes
        for file in compress(files, is_unused):
            if is_output or file in folder.report_files:
                yield Unused(file, IN_OUTPUT)
            elif file in folder.masks:
                yield Unused(file, _A_MASK)
            elif file.lower().endswith(IMAGE_SUFFIXES):
                yield Unused(file, survey.reasons.get(file, outer))
            elif not is_note(file):
                kind = next(
                    why for ends, why in _OTHER_KINDS.items() if file.lower().endswith(ends)
                )
                usual = kind.format(noun=survey.target.noun, layout=reading.layout)
                yield Unused(file, survey.reasons.get(file, usual))
        for sub in folder.all_subfolders:
            is_masks = not is_output and sub in folder.mask_folders
            yield from visit(sub, _A_MASK if is_masks else outer, is_output or sub.is_output)

    return list(visit(root, f"not part of the {reading.layout}", False))
