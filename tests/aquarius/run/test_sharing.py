"""What is handed on opens elsewhere, and tells nothing of its owner's machine."""

import hashlib
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import aquarius_config, seeded, write_captioned

from discreta import DiscretaError, aquarius
from discreta.aquarius.encoders.seeded import write_seeded_encoder
from discreta.aquarius.run.workflow import fit
from discreta.aquarius.storage.model_file import ModelFile

SECRET = "the-owner-s-own"
WORDS = ["picture, café: a thing 0 1 2 3 4 5"]


def litter(encoder):
    """Leave in an encoder's folder what a user's often holds, and pickle its weights."""
    torch.save(load_file(encoder / "model.safetensors"), encoder / "pytorch_model.bin")
    (encoder / "model.safetensors").unlink()
    torch.save({"output_dir": SECRET}, encoder / "training_args.bin")
    for name in ("notes.txt", "keys.json", "other.safetensors"):
        (encoder / name).write_text(SECRET)
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "name_or_path")):
        config = json.loads((encoder / name).read_text()) | {key: f"/home/{SECRET}/bert"}
        (encoder / name).write_text(json.dumps(config))


def assert_tells_nothing(path):
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        content = file.name.encode() + file.read_bytes()
        for private in (SECRET, tempfile.gettempdir() + "/", "notes.txt", "data.pkl"):
            assert private.encode() not in content, (file, private)


def draw(path):
    pipeline = aquarius.AquariusPipeline.from_pretrained(path, "dense")
    return pipeline("a thing", generator=seeded(), output_type="pt").images


@pytest.fixture
def run():
    home = Path(SECRET).resolve()
    write_seeded_encoder(home / "encoder", WORDS, 0)
    litter(home / "encoder")
    keys = {"text.encoder": home / "encoder", "data.cache_dir": home / "cache", "train.steps": 1}
    keys |= {"evaluation.feature_model": home / "dino"}
    return fit(aquarius_config(home / "run", write_captioned(home / "data", "txt"), keys))[0]


def test_a_model_folder_a_packed_file_and_a_saved_pipeline_stand_alone(run, cli):
    expected = draw(run)
    assert cli("aquarius", "pack", run, "--out", "packed")[0] == 0
    aquarius.AquariusPipeline.from_pretrained(run).save_pretrained("saved")
    shutil.copytree(run / "model", "copied")
    shutil.rmtree(SECRET)
    for shared in map(Path, ("packed", "saved", "copied")):
        assert_tells_nothing(shared)
        assert torch.equal(draw(shared), expected)


def test_what_is_made_from_an_earlier_release_s_model_tells_nothing_either(run, cli):
    old = Path("old")
    files = sorted(shutil.copytree(f"{SECRET}/encoder", old / "text_encoder").iterdir())
    hashes = b"".join(f.name.encode() + hashlib.sha256(f.read_bytes()).digest() for f in files)
    file = ModelFile.read(run / "model" / "unet.safetensors")
    file.pipeline["text"]["revision"] = f"sha256:{hashlib.sha256(hashes).hexdigest()[:32]}"
    with_paths = json.loads((run / "run.json").read_text())["aquarius"]["training"]
    replace(file, training=with_paths).write(old / "unet.safetensors")

    assert cli("aquarius", "pack", old, "--out", "packed")[0] == 0
    keys = {"model.init_from": old, "train.steps": 1}
    tuned = fit(aquarius_config("tuned", f"{SECRET}/data", keys))[0]
    assert_tells_nothing(Path("packed"))
    assert_tells_nothing(tuned / "model")
    assert torch.equal(draw("packed"), draw(old))


def test_a_run_from_a_packed_file_runs_again_from_its_config_until_that_file_changes(run, cli):
    assert cli("aquarius", "pack", run, "--out", "packed")[0] == 0
    keys = {"model.init_from": "packed", "train.steps": 1}
    tuned = fit(aquarius_config("tuned", f"{SECRET}/data", keys))[0]
    config = aquarius.Config.load(tuned / "config.yaml")
    assert torch.equal(draw(fit(config.updated({"output_dir": "again"}))[0]), draw(tuned))
    fit(config.updated({"train.steps": 2}))

    assert cli("aquarius", "pack", tuned, "--out", "packed")[0] == 0
    with pytest.raises(DiscretaError, match=r"started from.* has changed"):
        fit(config.updated({"train.steps": 3}))


def test_a_note_beside_an_encoder_does_not_stop_its_run_from_resuming(run):
    Path(SECRET, "encoder", "later.txt").write_text("an idea")
    config = aquarius.Config.load(run / "config.yaml", ["train.steps=2"])
    assert ModelFile.read(fit(config)[0] / "model" / "unet.safetensors").training["step"] == 2
