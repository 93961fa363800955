"""The `inspect` command of both models. It reads the data as `train` does, without torch."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from discreta.data.captioned import CAPTION_TEMPLATE, Captioned, caption_for
from discreta.data.config import DataSection
from discreta.data.dataset import DataSet, read_captioned, read_labelled, trainable
from discreta.data.images import FileImages
from discreta.data.summary import class_counts, in_full

_KEYS = ("class_folders", "page", "verbatim_labels")


def inspect(arguments: Namespace) -> None:
    is_classifier = arguments.model == "didicm"
    config = DataSection().for_other_data(arguments.overrides, _KEYS)
    data = (read_labelled if is_classifier else read_captioned)(arguments.path, config)
    data = replace(data, splits=trainable(data.splits, arguments.path, is_classifier))
    template = None if is_classifier else CAPTION_TEMPLATE
    if not arguments.json:
        print(in_full(data, template))
        return
    content = {
        "path": str(data.path),
        "layout": data.layout,
        "splits": {name: len(split) for name, split in data.splits.items()},
        "classes": class_counts(data) if data.is_labelled else None,
        "merged": data.merged,
        "images": list(_images(data, template)),
        "unused": [item._asdict() for item in data.unused],
    }
    print(json.dumps(content))


def _images(data: DataSet, template: str | None) -> Iterator[dict[str, Any]]:
    for name, split in data.splits.items():
        if isinstance(split, Captioned):
            facts = [{"captions": captions} for captions in split.captions]
        else:
            classes = [_of_class(label, template) for label in split.classes]
            facts = [classes[label] for label in split.labels.tolist()]
        in_arrays = (f"{data.path}/{name}/{row}" for row in range(len(split)))
        paths = split.images.paths() if isinstance(split.images, FileImages) else in_arrays
        for path, fact in zip(paths, facts, strict=True):
            yield {"path": path, "split": name, **fact}


def _of_class(label: str, template: str | None) -> dict[str, Any]:
    return {"label": label} | ({"captions": [caption_for(label, template)]} if template else {})
