import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.serving import sample_folder
from discreta.aquarius.serving.caption_files import open_captions
from discreta.errors import DiscretaError

TEXTS = ["a photo, of a 01", "café", "café"]
COCO = {"annotations": [{"image_id": 7, "id": i, "caption": t} for i, t in enumerate(TEXTS)]}


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metadata.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def sample(aquarius_run, cli):
    Path("captions.txt").write_text("\n\n".join(TEXTS))
    command = ["aquarius", "sample", aquarius_run, "--prompts", "captions.txt", "--count", 2]
    return lambda *flags: cli(*command, "--backend", "dense", *flags)


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("windows.txt", "\ufeffa photo,  of a 01 \r\n\r\ncafé\r\ncafé", {"line": 4}),
        ("mac", "a photo, of a 01\rcafé\rcafé\r", {"line": 3}),
        ("a.tsv", "Prompt\tKind\n" + "".join(f"{text}\tx\n" for text in TEXTS), {"line": 4}),
        ("a.csv", 'caption\n"a photo, of a 01"\ncafé\ncafé\n', {"line": 4}),
        ("a.jsonl", "\n".join(json.dumps({"prompt": text}) for text in TEXTS), {"line": 3}),
        ("coco.json", json.dumps(COCO), {"image_id": 7, "id": 2}),
    ],
)
def test_every_form_of_file_gives_the_same_captions_and_their_places(name, content, place):
    Path(name).write_bytes(content.encode())
    with open_captions(Path(name)) as captions:
        assert [caption["text"] for caption in captions] == TEXTS
        assert list(captions)[-1] == {"text": "café", **place}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "no prompt in it"),
        ("a.txt", "one\ncafé".encode("latin-1"), "line 2: this is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "not UTF-8"),
        ("a.json", b'["one"]', "not a COCO captions file"),
        ("a.jsonl", b'{"text": "one"}\n{"text": null}', "line 2: the caption is empty"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(DiscretaError, match=message), open_captions(Path(name)):
        pass


def test_each_picture_is_the_one_of_its_row_s_caption_and_seed(aquarius_run, sample):
    status, out, _ = sample("--seed", 5)
    found = rows("samples")
    assert status == 0
    assert [row["text"] for row in found] == [text for text in TEXTS for _ in range(2)]
    assert found[2] == {"file_name": "000002-café.png", "text": "café", "line": 3, "seed": 7}
    assert out.split() == [f"samples/{row['file_name']}" for row in found]
    pipeline = AquariusPipeline.from_pretrained(aquarius_run, "dense")
    for row in found:
        alone = pipeline(row["text"], generator=torch.Generator().manual_seed(row["seed"])).images
        picture = Image.open(Path("samples", row["file_name"]))
        assert np.abs(np.asarray(picture, int) - np.asarray(alone[0])).max() <= 1
        assert json.loads(picture.text["discreta"])["prompt"] == row["text"]


def test_a_stopped_command_goes_on_to_the_same_folder_and_no_other_mixes_in(sample, monkeypatch):
    sample("--out", "whole")
    write = sample_folder.replacing

    def stop_at_the_last(path, reserved):
        if path.name.startswith("000005"):
            raise KeyboardInterrupt
        return write(path, reserved)

    with monkeypatch.context() as patch:
        patch.setattr(sample_folder, "replacing", stop_at_the_last)
        assert sample()[0] == 130
    assert sample()[1].split() == ["samples/000005-café.png"]
    assert contents("samples") == contents("whole")
    status, _, error = sample("--steps", 3)
    assert (status, "num_inference_steps was 2 and is now 3" in error) == (2, True)
    assert "exists already" in sample("--out", ".")[2]
    assert contents("samples") == contents("whole")
