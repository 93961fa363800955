"""Drawing a file of captions into a folder of its own, which outside tools can score.

Picture i has a name that begins with i, the seed `seed` + i, and row i of `metadata.jsonl`, which
is the layout of Hugging Face's `imagefolder`. The same command goes on where it stopped.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from discreta.aquarius.pipeline.requests import seed_range
from discreta.aquarius.serving.caption_files import Caption, Captions
from discreta.aquarius.serving.painters import Painter, Settings
from discreta.aquarius.serving.records import drawing_record, file_name, recorded_png
from discreta.config import flatten
from discreta.console import collecting_warnings, note, progress, warn
from discreta.errors import DiscretaError
from discreta.files import replacing, unused_folder
from discreta.tensor_file import checksum
from discreta.training.run_folder import lock
from discreta.versions import Format

SAMPLES = Format("discreta.aquarius.samples")
METADATA = "metadata.jsonl"
_REQUEST = ".samples.json"
_CHECKED_AT_ONCE = 4096
_MOST_WARNINGS = 3
T = TypeVar("T")


def check_captions(painter: Painter, captions: Captions) -> None:
    """Refuse now a caption that would stop the work hours later. Warn of the first losses only."""
    losses: list[str] = []
    each = progress(captions, "checking captions", total=captions.count)
    for batch in _batches(each, _CHECKED_AT_ONCE):
        with collecting_warnings(losses):
            refusal = painter.check_texts([caption["text"] for caption in batch])
        del losses[_MOST_WARNINGS:]
        if refusal:
            refused = batch[refusal[0]]
            where = f"line {refused['line']}" if "line" in refused else f"id {refused['id']}"
            raise DiscretaError(
                f"the caption {refused['text'][:60]!r}… ({where}) {refusal[1]}; shorten it"
            )
    for loss in losses:
        warn(loss)


def draw_captions(
    painter: Painter,
    captions: Captions,
    folder: Path,
    settings: Settings,
    *,
    repeats: int,
    batch_size: int,
    low_memory: bool,
    seed: int,
) -> Iterator[Path]:
    """Draw `repeats` pictures of each caption, and yield the paths of those that are new."""
    total = len(seed_range(seed, captions.count * repeats))
    request = {
        "captions": captions.digest,
        "count": repeats,
        "seed": seed,
        "weights": checksum(painter.denoiser.file.tensors)[:16],
        "encoders": painter.encoder_identities(),
        **drawing_record(painter, settings),
    }
    request = json.loads(json.dumps(request))
    _check_folder(folder, request)
    rows = _rows(captions, repeats, seed, digits=max(6, len(str(total - 1))))

    def draw(batch: list[Caption]) -> list[bytes]:
        prompts = painter.encode([row["text"] for row in batch], settings["negative_prompt"])
        if low_memory:
            painter.release_text_encoder()
        seeds = [row["seed"] for row in batch]
        images = painter.draw_shown(prompts, range(len(batch)), seeds, settings)
        return [
            recorded_png(image, painter, row["text"], row["seed"], settings)
            for image, row in zip(images, batch, strict=True)
        ]

    with lock(folder), progress(None, "generating", total=total) as bar:
        listed = _count_lines(folder / METADATA)
        for batch in _batches(rows, batch_size):
            paths = [folder / row["file_name"] for row in batch]
            if not all(path.exists() for path in paths):
                pngs = draw(batch)  # all of it, since a picture's last bits depend on its batch
                if not (folder / _REQUEST).exists():  # only now, when no setting can be refused
                    SAMPLES.write_json(folder / _REQUEST, request)
                for path, png in zip(paths, pngs, strict=True):
                    if not path.exists():
                        with replacing(path, reserved=True) as scratch:
                            scratch.write_bytes(png)
                        yield path
            new = (row for row in batch if row["seed"] - seed >= listed)
            with (folder / METADATA).open("a") as metadata:
                metadata.write("".join(f"{json.dumps(row)}\n" for row in new))
            bar.update(len(batch))
    note(f"{total:,} pictures; their captions are in {folder / METADATA}")


def _check_folder(folder: Path, request: dict[str, Any]) -> None:
    """Tools score all the pictures of a folder together, so it must hold no others."""
    if not (folder / _REQUEST).exists():
        unused_folder(folder)
        return
    before = dict(flatten(SAMPLES.read_json(folder / _REQUEST)))
    for key, value in ({"loras": None} | dict(flatten(request))).items():
        if before.get(key) != value:
            raise DiscretaError(
                f"{folder} holds other pictures: {key} was {before.get(key)} and is now {value}. "
                "Nothing was changed; choose another --out"
            )


def _rows(captions: Captions, repeats: int, seed: int, digits: int) -> Iterator[Caption]:
    each = (caption for caption in captions for _ in range(repeats))
    for number, caption in enumerate(each):
        name = file_name(number, caption["text"], digits)
        yield {"file_name": name, **caption, "seed": seed + number}


def _count_lines(path: Path) -> int:
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return sum(1 for _ in file)


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
