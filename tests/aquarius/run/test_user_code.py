from pathlib import Path

import pytest
import torch
from support import aquarius_config, last_checkpoint, seeded
from torch import nn

from discreta import Callback, DiscretaError, aquarius
from discreta.aquarius import AquariusPipeline
from discreta.aquarius.run.user_code import UserCode
from discreta.aquarius.run.workflow import fit
from discreta.files import read_json

SCHEDULE = {"optimizer.decay_steps": 4, "optimizer.warmup_steps": 0, "train.log_every": 1}
STUDENT = {"sampling": {"solver": "distilled", "steps": 1, "guidance_scale": 1}, "teacher.steps": 1}


class Denoiser(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.words = nn.Linear(64, 8)
        self.rest = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Conv2d(8, 3, 1))

    def forward(self, x, timesteps, context, mask):
        told = self.words((context * mask[..., None]).mean(1)) + timesteps[:, None] / 1000
        return self.gain * self.rest(self.first(x) + told[..., None, None])


def above(threshold):
    def quantizer(groups):
        scales = groups.abs().amax(1)
        return groups.sign() * (groups.abs() > threshold * scales[:, None]), scales

    return quantizer


def signs(groups):
    return groups.sign(), torch.full((len(groups),), 0.25)


def own_config(run, data, keys=None):
    usual = {"model.channels": aquarius.Config().model.channels, "latents.patch": 1}
    return aquarius_config(run, data, {**usual, **SCHEDULE, "train.steps": 4, **(keys or {})})


class Rows(Callback):
    def __init__(self):
        self.steps = []

    def on_log(self, row):
        self.steps.append(row["step"])


@pytest.fixture(scope="module")
def own_run(tmp_path_factory, classes):
    config = own_config(tmp_path_factory.mktemp("own"), classes, {"train.steps": 9})
    rows = Rows()
    code = {"network": Denoiser(), "quantizer": above(0.7)}
    run = aquarius.train(config, overrides=["train.steps=4"], callbacks=[rows], **code)
    assert rows.steps == [1, 2, 3, 4]
    return run


def test_the_packed_model_has_the_user_s_codes_of_the_averaged_weights(own_run):
    checkpoint = last_checkpoint(own_run)
    average = checkpoint.weights["words.weight"]
    assert not torch.equal(average, checkpoint.parts["model"]["words.weight"])
    codes, scales = above(0.7)(average.view(-1, 128))
    pipeline = AquariusPipeline.from_pretrained(own_run, "dense", network=Denoiser())
    found = pipeline.unet.words.weight.float().view(-1, 128)
    torch.testing.assert_close(found, codes * scales[:, None], rtol=0.01, atol=0)
    assert checkpoint.parts["model"]["rest.0.num_batches_tracked"] == 4
    assert own_run.metrics.keys() >= {"val_loss", "prompt_agreement"}


def test_a_run_resumes_exactly_with_the_same_code_and_is_refused_with_other(own_run, classes):
    given = Denoiser()
    before = given.first.weight.clone()
    fit(own_config("run", classes, {"train.steps": 2}), code=UserCode(given, above(0.7)))
    assert type(given.first) is nn.Conv2d
    assert torch.equal(given.first.weight, before)
    for code, message in [
        (UserCode(Denoiser(2.0), above(0.7)), "the network has other"),
        (UserCode(Denoiser(), above(0.6)), "the quantizer has other"),
        (UserCode(None, above(0.7)), r"aquarius.train\(config, network="),
        (UserCode(Denoiser()), r"aquarius.train\(config, quantizer="),
    ]:
        with pytest.raises(DiscretaError, match=message):
            fit(own_config("run", classes), code=code)
    fit(
        aquarius.Config.load("run/config.yaml", ["train.steps=4"]),
        code=UserCode(Denoiser(), above(0.7)),
    )
    whole, halves = (last_checkpoint(run).weights for run in (own_run, Path("run")))
    assert all(torch.equal(whole[key], halves[key]) for key in whole)


def test_a_network_s_own_low_bit_layers_decide_and_a_budget_is_kept(classes):
    network = aquarius.make_lowbit(Denoiser(), "binary", 16, skip="first")
    run, config, _ = fit(
        own_config("run", classes, {"train.steps": None, "train.minutes": 0.001}),
        code=UserCode(network, signs),
    )
    assert (config.model.mode, config.model.group_size) == ("binary", 16)
    record = read_json(run / "run.json")
    assert record["aquarius"]["layers"].keys() == {"words", "rest.2"}
    packed = AquariusPipeline.from_pretrained(run, "dense", network=Denoiser()).unet
    assert packed.words.weight.abs().unique().tolist() == [0.25]
    assert last_checkpoint(run).step == record["budget"]["steps"]


@pytest.mark.parametrize(
    ("keys", "code", "message"),
    [
        ({"model.heads": 2}, UserCode(Denoiser), "model.heads has no effect"),
        ({"model.family": "dit"}, UserCode(Denoiser), "model.family has no effect"),
        ({"latents.patch": 2}, UserCode(Denoiser), "latents.patch has no effect"),
        ({"model.mode": "float"}, UserCode(Denoiser, above(0.5)), "quantizer has no effect"),
        (
            {"model.mode": "binary"},
            UserCode(lambda: aquarius.make_lowbit(Denoiser())),
            "ternary already",
        ),
        ({}, UserCode(lambda: nn.LazyLinear(3)), "lazy layers"),
    ],
)
def test_what_would_be_ignored_is_refused_before_the_folder_is_made(classes, keys, code, message):
    with pytest.raises(DiscretaError, match=message):
        fit(own_config("run", classes, keys), code=code)
    assert not Path("run").exists()


def test_each_command_works_with_a_user_s_network_or_says_what_to_do(own_run, cli):
    for words in (
        ["sample", own_run, "a photo"],
        ["eval", own_run, "--out", "out"],
        ["distill", own_run, "--out", "out", "--steps", 1],
        ["convert", own_run, "--out", "out"],
        ["train", f"model.init_from={own_run}", "output_dir=out"],
        ["train", "--config", own_run / "config.yaml"],
    ):
        status, _, error = cli("aquarius", *words)
        assert (status, "network=" in error) == (2, True), (words, error)
    assert "own networks" in cli("aquarius", "export", own_run, "--out", "out")[2]
    assert cli("aquarius", "pack", own_run, "--out", "packed")[0] == 0
    pipelines = [
        AquariusPipeline.from_pretrained(p, "dense", network=Denoiser())
        for p in (own_run, "packed")
    ]
    first, second = (pipeline("a photo", generator=seeded()).images for pipeline in pipelines)
    assert first == second


@pytest.mark.parametrize("start", ["", "model"])
def test_a_user_s_network_is_distilled_in_python_from_its_own_weights(own_run, classes, start):
    teacher = own_run / start
    keys = {**STUDENT, "model.init_from": teacher, "teacher.path": teacher, "optimizer.lr": 1e-9}
    config = own_config("student", classes, {**keys, "train.steps": 1, "text.encoder": "inherited"})
    with pytest.raises(DiscretaError, match="does not fit"):
        fit(config, code=UserCode(nn.Linear(2, 2), above(0.7)))
    run = fit(config, code=UserCode(Denoiser, above(0.7)))[0]
    student, taught = (
        AquariusPipeline.from_pretrained(p, "dense", network=Denoiser()) for p in (run, own_run)
    )
    assert torch.equal(student.unet.words.weight.sign(), taught.unet.words.weight.sign())


def test_our_quantizer_never_takes_the_place_of_the_user_s_in_silence(classes, cli):
    keys = {"train.steps": 2, "train.checkpoint_every": 1}
    fit(aquarius_config("run", classes, keys), code=UserCode(quantizer=above(0.7)))
    assert cli("aquarius", "pack", "run", "--out", "packed")[0] == 0
    name = "mid_block.resnets.0.conv1"
    weights = aquarius.load_packed("packed", "dense").get_submodule(name).weight
    assert (weights == 0).float().mean() > 0.6  # ours leaves about a quarter
    quick = ["train.steps=1", "train.batch_size=2", "device=cpu"]
    for words in (
        ["pack", min(Path("run/checkpoints").glob("step-*")), "--out", "out"],
        ["distill", "run", "--out", "out", "--steps", 1, *quick],
        ["train", "model.init_from=run", "output_dir=out", *quick],
    ):
        status, _, error = cli("aquarius", *words)
        assert (status, "your own quantizer" in error, Path("out").exists()) == (2, True, False)
    keys = {"model.init_from": "packed", "train.steps": 1, "text.encoder": "inherited"}
    with pytest.warns(UserWarning, match="your own quantizer"):
        fit(aquarius_config("tuned", classes, keys))
