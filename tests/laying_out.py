"""Laying small data sets out under `data/`, and seeing them through `inspect`."""

import io
import json
from pathlib import Path

from support import picture

picture(0).save(PNG := io.BytesIO(), "PNG")
TRAIN, VAL, TEST = "train", "validation", "test"


def lay_out(images, texts=None):
    for name, content in {**dict.fromkeys(images, PNG.getvalue()), **(texts or {})}.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(content.encode() if isinstance(content, str) else content)


def inspect(cli, model, path="data", *keys):
    """Return each image's split and label or captions, and each unused file's reason."""
    status, out, error = cli(model, "inspect", path, "--json", *keys)
    assert status == 0, error
    content = json.loads(out)
    prefix = f"{Path('data').resolve()}/"
    key = (lambda i: i["label"]) if model == "didicm" else (lambda i: "|".join(i["captions"]))
    images = {i["path"].removeprefix(prefix): (i["split"], key(i)) for i in content["images"]}
    assert len(images) == len(content["images"])
    return images, {u["path"].removeprefix(prefix): u["reason"] for u in content["unused"]}


def refusal(cli, model, path="data", *keys):
    status, out, error = cli(model, "inspect", path, "--json", *keys)
    assert (status, out) == (2, "")
    return error
