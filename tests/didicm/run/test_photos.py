import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from support import DEVICES, didicm_config, flip_bit, picture, write_classes

from discreta import DiscretaError, didicm
from discreta.didicm.evaluation.audit import Audit
from discreta.didicm.prediction import inference
from discreta.didicm.probe import fitting
from discreta.didicm.run import probing
from discreta.didicm.run.task import ClassifierTask
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows

NAMES = ["=red", "<green>", "blue"]
WRONG = {"wrong0.png": "<green>", "wrong1.png": "blue"}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}


def write_unequal(root):
    for label, (name, count) in enumerate(zip(NAMES, [40, 20, 10], strict=True)):
        (root / name).mkdir(parents=True)
        for i in range(count):
            picture([7, label, i], channel=label).save(root / name / f"{i}.png")
    return root


@pytest.fixture(scope="module", autouse=True)
def _short_search():
    """Every lower penalty suits classes of one colour a little better, and takes time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_PENALTIES", [1e-2, 3e-3])
        yield


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**SIZES, image_size=12)
    transformers.Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("vit"))
    return folder


def photos(backbone, data, run="run", keys=None, recipe="photos"):
    own = {"model.backbone": backbone, "data.path": data, "output_dir": run, "device": "cpu"}
    own |= {"data.cache_dir": Path(run).parent / "cache", "train.workers": 0, "data.image_size": 8}
    return didicm.Config.load(recipe).updated(own).updated(keys or {})


@pytest.fixture(scope="module")
def messy(tmp_path_factory, backbone):
    """A finished run, whose data has two wrong labels and a mirrored twin in the test split."""
    home = tmp_path_factory.mktemp("messy")
    train, test = write_unequal(home / "data" / "train"), write_classes(home / "data/test", NAMES)
    for i, name in enumerate(WRONG):
        picture([8, i], channel=i + 1).save(train / "=red" / name)
    ImageOps.mirror(Image.open(train / "blue" / "3.png")).save(test / "blue" / "twin.png")
    return didicm.train(photos(backbone, home / "data", home / "run"))


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the batches that go through a trunk."""
    sizes, encode = [], inference.encode
    monkeypatch.setattr(inference, "encode", lambda m, p: sizes.append(len(p)) or encode(m, p))
    return sizes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:only one or two images")
def test_a_second_fit_encodes_only_what_is_new(backbone, encoded, device):
    data = write_unequal(Path("data"))

    def count(run="run", keys=None):
        encoded.clear()
        fit(photos(backbone, data, run, {"device": device, **(keys or {})}))
        return sum(encoded)

    assert count() == 70
    (data / "=red" / "0.png").rename(data / "blue" / "moved.png")
    picture(1).save(data / "=red" / "1.png")
    (data / "grey").mkdir()
    Image.new("RGB", (9, 9), "grey").save(data / "grey" / "0.png")
    assert count() == 2
    assert "grey" in didicm.Classifier.load("run").classes
    assert count("elsewhere") == 0
    flip_bit(
        min(Path("cache").glob("features-*/*.safetensors"), key=lambda path: path.stat().st_size)
    )
    assert count() == 0  # nothing has changed, so the run keeps its model
    assert count("damaged") == 2
    assert count("cropped", {"data.crop": 0.5}) == 71
    with pytest.raises(DiscretaError, match="another output_dir"):
        fit(photos(backbone, shutil.copytree(data, "other")))


@pytest.mark.filterwarnings("ignore:.*cannot write there")
def test_a_cache_that_cannot_be_written_costs_only_a_warning(backbone, classes):
    Path("cache").touch()
    with pytest.warns(UserWarning, match="without the cache"):
        run, _ = fit(photos(backbone, classes, keys={"model.objective": "cross_entropy"}))
    assert didicm.Classifier.load(run).predict([picture(0)]) == ["<b>x"]


def test_no_image_is_carved_and_eval_repeats_the_cross_validation(backbone, classes, cli):
    run, splits = fit(photos(backbone, classes))
    assert list(splits.parts) == ["train"]
    assert len(didicm.Classifier.load(run).calibration.labels) == 60
    metrics = json.loads(cli("didicm", "eval", run, "--json")[1])
    assert (metrics["split"], metrics["count"], metrics["top1"]) == ("cross-validation", 60, 1)
    assert "pass --data" in cli("didicm", "eval", shutil.copytree(run / "model", "alone"))[2]


def test_copies_of_noise_are_listed_and_are_not_learned_from_their_twins(backbone):
    generator = np.random.default_rng(0)
    for i in range(40):
        (folder := Path("data", "ab"[i % 2])).mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8))
        noise.resize((64, 64)).save(folder / f"{i}.png")
        noise.resize((48, 48)).save(folder / f"{i}-small.png")
    run, _ = fit(photos(backbone, "data"))
    classifier, audit = didicm.Classifier.load(run), Audit.read(run)
    assert read_rows(run)[-1]["val_top1"] < 0.7
    assert len(classifier.calibration.labels) == len(classifier.novelty_detector.references) == 40
    assert (len(audit.duplicates), audit.suspects) == (40, [])
    unsearched = Audit.read(fit(photos(backbone, "data", "off", {"data.find_copies": False}))[0])
    assert "not searched" in str(unsearched)


def test_one_image_a_class_is_enough_and_nothing_is_measured_on_it(backbone, cli):
    with pytest.warns(UserWarning, match="only one or two images show"):
        run, _ = fit(photos(backbone, write_classes(Path("data"), NAMES, 1)))
    assert didicm.Classifier.load(run).predict([picture(5, channel=2)]) == ["blue"]
    summary = cli("didicm", "eval", run)[1]
    assert "Nothing could be measured" in summary
    assert "0.00%" not in summary + (run / "report/report.html").read_text()


def test_audit_lists_the_wrong_labels_and_the_twin_in_every_form(messy, cli):
    found = json.loads(cli("didicm", "audit", messy, "--json")[1])
    assert {Path(e["path"]).name: e["suggested"] for e in found} == WRONG
    assert found[0]["score"] >= found[1]["score"]
    rows = list(csv.DictReader(io.StringIO(cli("didicm", "audit", messy, "--csv")[1])))
    assert [row["label"] for row in rows] == ["'=red"] * 2
    pairs = json.loads(cli("didicm", "audit", messy, "--json", "--duplicates")[1])
    assert (Path(pairs[0]["path"]).name, Path(pairs[0]["twin_path"]).name) == ("twin.png", "3.png")
    assert pairs[0]["left_out"]
    for text in (cli("didicm", "audit", messy)[1], (messy / "report/report.html").read_text()):
        assert all(name in text for name in (*WRONG, "twin.png"))
    assert "looks like: &lt;green&gt;" in text


def test_the_audit_s_csv_corrects_a_later_fit_after_the_data_has_moved(messy, backbone, cli):
    header, *rows = cli("didicm", "audit", messy, "--csv")[1].splitlines()
    decisions = {"wrong0.png": "<green>", "wrong1.png": "'=red"}
    filled = [row[:-2] + decisions[Path(next(csv.reader([row]))[0]).name] for row in rows]
    Path("fixes.csv").write_text("\n".join([header, *filled]))
    data = shutil.copytree(messy.parent / "data", Path("moved"))
    run = didicm.train(photos(backbone, data, keys={"data.corrections": "fixes.csv"}))
    audit = didicm.audit(run)
    assert (audit.suspects, len(audit.decisions)) == ([], 2)
    assert audit.effect["after"]["top1"] == didicm.evaluate(run)["top1"] == run.metrics["top1"]
    assert "1 confirmed, 1 changed, 0 dropped" in (run / "report/report.html").read_text()
    assert str(Path.cwd()).encode() not in (run / "model/classifier.safetensors").read_bytes()


def test_embed_gives_what_the_head_classifies_and_evaluate_takes_a_data_set(messy):
    classifier = didicm.Classifier.load(messy, "cpu")
    images = [picture(50 + i, channel=i) for i in range(3)]
    logits = classifier.network.fc(torch.from_numpy(classifier.embed(images)))
    assert [classifier.classes[i] for i in logits.argmax(1)] == NAMES
    assert classifier.embed([]).shape == (0, classifier.network.fc.in_features)
    metrics = didicm.evaluate(messy, list(zip(images, [*NAMES[:2], NAMES[0]], strict=True)))
    assert metrics["top1"] == pytest.approx(2 / 3)


def test_a_run_without_its_audit_is_audited_by_its_own_predictions(messy, cli):
    (shutil.copytree(messy, Path("alone")) / "audit.json").unlink()
    _, out, error = cli("didicm", "audit", "alone", "--json")
    assert {Path(entry["path"]).name for entry in json.loads(out)} == WRONG.keys()
    assert "has learned its training labels" in error


def test_predict_flags_a_foreign_image_and_gives_sets_by_class(messy, cli):
    Image.new("RGB", (9, 9), "white").save("foreign.png")
    paths = ["foreign.png", messy.parent / "data" / "train" / "blue" / "0.png"]
    arguments = ["didicm", "predict", messy, *paths, "--json", "--coverage", "0.95"]
    entries = json.loads(cli(*arguments)[1])
    assert [entry["unfamiliar"] for entry in entries] == [True, False]
    classifier = didicm.Classifier.load(messy)
    assert classifier.novelty(paths)[0] > classifier.novelty_detector.threshold
    assert "blue" in classifier.predict_sets([picture(0)], 0.95, per_class=True)[0]  # too few
    assert "blue" not in classifier.predict_sets([picture(0)], 0.95, per_class=False)[0]
    assert [entry["set"] for entry in entries] == classifier.predict_sets(paths, 0.95)


def test_onnxruntime_gives_the_classifier_s_probabilities(messy, cli):
    classifier = didicm.Classifier.load(messy, "cpu").with_sampler(steps=2)
    object.__setattr__(classifier.calibration, "temperature", 3.0)
    classifier.save("model")
    assert cli("didicm", "export", "model", "--out", "a.onnx")[0] == 0
    session = onnxruntime.InferenceSession("a.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classifier.classes
    for count in (1, 5):
        pixels = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
        found = session.run(None, {"pixels": pixels})[0]
        assert found == pytest.approx(classifier.predict_proba(pixels), abs=1e-4)
    Path("mine.onnx").write_text("mine")
    assert "not written by Discreta" in cli("didicm", "export", "model", "--out", "mine.onnx")[2]
    classifier.with_sampler(method="cl").save("model")
    assert "random labels" in cli("didicm", "export", "model", "--out", "a.onnx")[2]


def test_finetune_starts_from_the_fitted_head_and_learns_corrected_labels(backbone, monkeypatch):
    data, tasks, loss = write_unequal(Path("data")), [], ClassifierTask.loss
    monkeypatch.setattr(ClassifierTask, "loss", lambda *a: tasks.append(a[0]) or loss(*a))
    keys = {"train.steps": 2, "optimizer.lr": 1e-9, "data.label_noise": 0.2, "augment.shift": 0}
    run, splits = fit(photos(backbone, data, keys=keys, recipe="finetune"))
    assert read_rows(run)[-1]["val_balanced_top1"] == 1
    folders = [Path(splits.train.images.path(row)).parent.name for row in splits.train.rows]
    assert [splits.train.classes[i] for i in tasks[0].corrected[:].argmax(1)] == folders
    monkeypatch.setattr(probing, "fit_probe", None)  # a resume reads the labels that it had
    fit(photos(backbone, data, keys=keys | {"train.steps": 3}, recipe="finetune"))
    assert tasks[-1] is not tasks[0]
    assert torch.equal(tasks[-1].corrected[:], tasks[0].corrected[:])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"augment.flip": True}, "augment.flip would have no effect"),
        ({"model.conditioning": "all"}, "needs model.conditioning=bayes"),
        ({"diffusion.wrong_labels": 0.7}, "must be below 0.667"),
        ({"diffusion.wrong_labels": 0.1, "model.objective": "cross_entropy"}, "no effect"),
        ({"model.backbone": "./nowhere"}, "no folder with a config.json"),
        ({"data.image_size": 3}, "at least 4"),
        ({"model.init_from": "nowhere"}, "model.init_from: nowhere"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(backbone, classes, keys, message):
    with pytest.raises(DiscretaError, match=message):
        fit(photos(backbone, classes, keys=keys))
    assert not Path("run").exists()


def test_unequal_classes_are_balanced_when_the_whole_network_trains(capsys):
    data = write_unequal(Path("data"))
    classifiers = []
    for run, keys in {"auto": {}, "off": {"train.balance": False}}.items():
        classifiers.append(didicm.Classifier.load(fit(didicm_config(run, data, keys))[0]))
    assert "--config photos" in capsys.readouterr().err
    balanced, plain = (inference.infer(c, [picture(0)]).probs[0] for c in classifiers)
    expected = plain / (np.array([16, 32, 8]) + 0.5)
    assert balanced == pytest.approx(expected / expected.sum(), abs=1e-5)
    assert (
        ClassifierTask(classifiers[0], fit(classifiers[0].config)[1], None).best_by
        == "val_balanced_top1"
    )


def test_init_from_keeps_each_class_s_weights_when_one_is_added(didicm_run, classes):
    data = shutil.copytree(classes, Path("data"))
    write_classes(data, ["00"], 10)
    keys = {"model.init_from": didicm_run, "train.steps": 1, "optimizer.lr": 1e-12}
    run, _ = fit(didicm.Config().updated({"data.path": data, "device": "cpu", **keys}))
    old, new = (didicm.Classifier.load(path, "cpu") for path in (didicm_run, run))
    assert new.classes == ["00", *old.classes]
    assert new.config.data.image_size == 8
    after = dict(new.network.named_parameters())
    for name, before in old.network.named_parameters():
        torch.testing.assert_close(after[name][len(after[name]) - len(before) :], before)


def test_init_from_a_frozen_run_goes_beside_it_and_warns_of_a_lost_class(backbone, encoded):
    data, own = write_unequal(Path("data")), {"data.cache_dir": "cache", "device": "cpu"}
    first, _ = fit(photos(backbone, data, "runs/didicm-data", own))
    (data / "blue").rename(data / "navy")
    encoded.clear()
    with pytest.warns(UserWarning, match="no images of 'blue'"):
        run, _ = fit(didicm.Config().updated({"data.path": data, "model.init_from": first, **own}))
    assert (run.name, encoded) == ("didicm-data-continued", [])
    assert didicm.Classifier.load(run).predict([picture(0, channel=2)]) == ["navy"]


def test_predict_imports_none_of_the_slow_packages(messy):
    code = "import sys, discreta.cli as c; c.main(); print(*sys.modules)"
    picture(0).save("a.png")
    command = [sys.executable, "-c", code, "didicm", "predict", messy, "a.png"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "=red" in loaded
    assert not {"matplotlib", "sympy", "timm", "torch._dynamo", "transformers"} & set(loaded)
