"""A user's own backbone, loss and forward process, from training to a stored model."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import didicm_config, last_checkpoint, picture, write_classes
from torch import nn

from discreta import Callback, DiscretaError, didicm
from discreta.didicm.evaluation.scoring import own_splits
from discreta.didicm.probe import fitting
from discreta.didicm.run.parts import Parts
from discreta.didicm.run.plan import make_plan
from discreta.didicm.run.processes import by_number
from discreta.didicm.run.workflow import fit
from discreta.training.logs import read_rows

RATES = torch.tensor([[-1.0, 0.5, 0.2], [0.7, -1.0, 0.8], [0.3, 0.5, -1.0]])
COLOURS = [picture(9, channel=channel) for channel in range(3)]
NAMES = ["<b>x", "=A1", "01"]


class Trunk(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Dropout(0.1))

    def forward(self, images):
        return self.gain * self.layers(images).view(images.shape[0], -1)


def weighted(weights):
    return lambda log_score, noised: noised.p0 @ weights * noised.score_entropy(log_score)


OWN = Parts(backbone=Trunk, loss=weighted(torch.ones(3)), process=RATES)


class Rows(Callback):
    def __init__(self, fail_at=None):
        self.rows = []
        self.fail_at = fail_at

    def on_log(self, row):
        if row["step"] == self.fail_at:
            raise KeyboardInterrupt
        self.rows.append(row)


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    monkeypatch.setattr(fitting, "_PENALTIES", [1e-2])


def assert_same_weights(run, other):
    found, expected = (last_checkpoint(path).parts for path in (run, other))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_own_parts_learn_resume_bit_for_bit_and_export(classes):
    keys = {"train.steps": 40, "train.log_every": 10, "train.checkpoint_every": 15}
    keys |= {"optimizer.lr": 0.02, "train.ema_decay": 0.5, "sampler.steps": 2}
    whole, _ = fit(didicm_config("whole", classes, keys), parts=OWN)
    with pytest.raises(KeyboardInterrupt):
        fit(didicm_config("run", classes, keys), None, OWN, [Rows(fail_at=20)])
    overrides = [f"{key}={value}" for key, value in keys.items()]
    run = didicm.train(didicm_config("run", classes), overrides=overrides, **vars(OWN))
    assert_same_weights(run, whole)
    assert run.metrics["top1"] == 1
    classifier = didicm.Classifier.load(run, "cpu", backbone=Trunk())
    assert classifier.predict(COLOURS) == NAMES
    torch.testing.assert_close(classifier.process.rates.float(), RATES)
    didicm.export_onnx(classifier, "a.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
    found = onnxruntime.InferenceSession("a.onnx").run(None, {"pixels": pixels})[0]
    assert found == pytest.approx(classifier.predict_proba(pixels), abs=1e-4)
    for wrong in ({}, {"network": Trunk()}):
        with pytest.raises(DiscretaError, match="pass backbone="):
            didicm.Classifier.load(run, **wrong)


def test_a_run_refuses_to_resume_with_other_parts(classes):
    config = didicm_config("run", classes, {"train.steps": 1})
    fit(config, parts=OWN)
    changes = {
        "the backbone has other": {"backbone": Trunk(gain=2)},
        "the loss has other": {"loss": weighted(torch.arange(3.0))},
        "the forward process has other": {"process": 2 * RATES},
        "pass its loss=": {"loss": None},
        "pass its process=": {"process": None},
    }
    for message, change in changes.items():
        with pytest.raises(DiscretaError, match=message):
            fit(config, parts=Parts(**vars(OWN) | change))


@pytest.mark.parametrize(
    ("keys", "stock"),
    [
        ({}, lambda log_score, noised: noised.score_entropy(log_score)),
        ({"model.objective": "cross_entropy"}, F.cross_entropy),
        ({"model.conditioning": "bayes"}, nn.CrossEntropyLoss()),
    ],
)
def test_the_stock_loss_as_the_user_s_changes_nothing_and_another_does(classes, keys, stock):
    def run(name, loss):
        return fit(didicm_config(name, classes, keys), parts=Parts(backbone=Trunk, loss=loss))[0]

    plain = run("plain", None)
    assert_same_weights(run("same", stock), plain)
    tripled = run("tripled", lambda *arguments: 3 * stock(*arguments))
    assert read_rows(tripled)[0]["loss"] == pytest.approx(3 * read_rows(plain)[0]["loss"], rel=0.1)


def test_photos_knows_a_backbone_by_content_and_keeps_a_model_while_nothing_changes(classes):
    def run(name, backbone, **keys):
        keys |= {"data.path": classes, "output_dir": name, "data.cache_dir": "cache"}
        log = Rows()
        config = didicm.Config.load("photos").updated(keys)
        folder, _ = fit(config, None, Parts(backbone=backbone), [log])
        return folder, log.rows, len(list(Path("cache").glob("features-*")))

    first, rows, caches = run("first", Trunk())
    assert (rows, caches) == (read_rows(first), 1)
    assert not (first / "checkpoints").exists()
    assert didicm.Classifier.load(first, backbone=Trunk).predict(COLOURS) == NAMES
    assert run("first", Trunk())[1:] == ([], 1)
    assert read_rows(first) == rows
    assert run("first", Trunk(), **{"calibration.coverage": 0.8})[1:] == (rows, 1)
    assert run("other code", Trunk(gain=2))[2] == 2
    trained = Trunk()
    nn.init.constant_(trained.layers[1].bias, 0.5)
    _, rows, caches = run("first", trained)
    assert (len(rows), caches) == (1, 3)


def test_an_ordinal_model_puts_10_after_9_and_needs_only_its_file(cli):
    data = write_classes(Path("data"), ["8", "9", "10"], each=6)
    run, _ = fit(didicm_config("run", data, {"diffusion.process": "ordinal"}))
    classifier = didicm.Classifier.load(shutil.copytree(run / "model", "alone"))
    ten, eight, nine = classifier.process.rates[:, classifier.classes.index("10")]
    assert (nine / eight, ten + eight + nine) == pytest.approx((4, 0))
    assert cli("didicm", "predict", "alone", data / "9", "--sampler", "cl")[0] == 0


@pytest.mark.parametrize(
    "order",
    [
        ["-2", "-1", "0", "0.25", ".5", "9", "10"],
        ["grade-1", "grade-2", "grade-10"],
        ["0-9", "10-19", "100+"],
        ["<10", "10 - 20", "over 20"],
        ["1_mild", "2_bad", "10_awful"],
        ["1e-3", "1e-2", "1"],
    ],
)
def test_the_numbers_in_the_names_order_the_classes(order):
    assert by_number(sorted(order)) == order


@pytest.mark.parametrize("names", [["low", "high"], ["A1", "B1"], ["500", "1,500"], ["1", "none"]])
def test_names_that_do_not_tell_an_order_give_none(names):
    assert by_number(names) is None


def test_a_matrix_s_rows_follow_the_given_order():
    data = write_classes(Path("data"), ["8", "9", "10"])
    with pytest.raises(DiscretaError, match=r"list the rows' classes in diffusion\.order"):
        make_plan(didicm_config("run", data), None, Parts(process=RATES))
    config = didicm_config("run", data, {"diffusion.order": [8, 9, 10]})
    rates = make_plan(config, None, Parts(process=RATES)).process.rates
    torch.testing.assert_close(rates.float(), RATES[[2, 0, 1]][:, [2, 0, 1]])


@pytest.mark.parametrize(
    ("keys", "parts", "message"),
    [
        ({}, {"backbone": nn.Conv2d(3, 4, 1)}, "no vector for an image"),
        ({}, {"backbone": nn.Linear(5, 5)}, "fails on an image of 8 px"),
        ({}, {"backbone": Trunk, "network": Trunk}, "not both"),
        ({"model.conditioning": "all"}, {"backbone": Trunk}, "sees no label"),
        ({}, {"loss": "focal"}, "must be a function"),
        ({}, {"loss": nn.Linear(3, 3)}, "would not be trained"),
        ({}, {"loss": F.cross_entropy}, r"calls loss\(log_score, noised\)"),
        ({}, {"loss": lambda log_score, _: log_score.mean()}, "a loss for each row"),
        ({}, {"loss": lambda _, noised: noised.t}, "no gradient"),
        ({"model.frozen": True}, {"backbone": Trunk, "loss": F.cross_entropy}, "no effect"),
        ({"model.objective": "cross_entropy"}, {"process": RATES}, "no effect"),
        ({"model.conditioning": "bayes"}, {"process": RATES}, "no effect"),
        ({}, {"process": [[-1, 1], [1, -1]]}, "is for 2 classes, and the data has 3"),
        ({}, {"process": 1e4 * RATES}, "too fast"),
        ({}, {"process": 1e-3 * RATES}, "too slow"),
        ({"diffusion.process": "ordinal"}, {}, "no numbers that tell their order"),
        ({"diffusion.process": "ordinal", "diffusion.order": NAMES[:2]}, {}, "no place for: '01'"),
        ({"diffusion.order": NAMES}, {}, "needs diffusion.process"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_refused(classes, keys, parts, message):
    with pytest.raises(DiscretaError, match=message):
        fit(didicm_config("run", classes, keys), parts=Parts(**parts))


def test_init_from_holds_out_no_image_that_the_earlier_model_trained_on(classes):
    def run(name, keys):
        return fit(
            didicm_config(name, data, {"train.steps": 1, **keys}), None, Parts(backbone=Trunk)
        )

    data = shutil.copytree(classes, Path("data"))
    first, before = run("first", {})
    (data / "00").mkdir()
    for seed in range(10):
        picture([99, seed]).save(data / "00" / f"{seed}.png")
    keys = {"model.init_from": first, "seed": 1}
    second, after = run("second", keys)
    held_out = np.concatenate([after.validation.digests, after.calibration.digests])
    assert not np.isin(held_out, before.train.digests).any()
    assert np.bincount(after.validation.labels).tolist() == [1, 2, 2, 2]
    with pytest.warns(UserWarning, match="which makes those too good"):
        run("as released", keys | {"data.carve_unseen": False})
    shutil.rmtree(first)
    again = own_splits(didicm.Classifier.load(second, backbone=Trunk))
    assert again.fingerprint() == after.fingerprint()
