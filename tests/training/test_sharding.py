"""`train.shard` on two real ranks, which do all their work in one start."""

import signal
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from sharded_work import fit_denoiser, work
from support import last_checkpoint

from discreta.aquarius.storage.model_file import ModelFile
from discreta.didicm import Classifier
from discreta.training.logs import read_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory, classes):
    with chdir(tmp_path_factory.mktemp("sharding")):
        fit_denoiser("plain", classes, 8, shard=False)
        fit_denoiser("mixed", classes, 2, shard=False)
        assert on_ranks(2, work, classes) == [1, -signal.SIGKILL]
        return Path.cwd()


def assert_same_state(run, expected):
    found, wanted = last_checkpoint(run), last_checkpoint(expected)
    assert found.step == wanted.step
    torch.testing.assert_close(found.parts, wanted.parts, rtol=1e-3, atol=2e-5)


def assert_same_rows(run, expected):
    for row, wanted in zip(read_rows(run), read_rows(expected), strict=True):
        assert row == pytest.approx(wanted, rel=1e-4)


def test_a_sharded_run_trains_evaluates_and_packs_as_one_process_does(folder):
    sharded, plain = folder / "sharded", folder / "plain"
    assert_same_state(sharded, plain)
    assert_same_rows(sharded, plain)
    packed = [ModelFile.read(run / "model/unet.safetensors").tensors for run in (sharded, plain)]
    torch.testing.assert_close(*packed)
    assert list(sharded.glob("report/**/step-00000008.png"))


def test_a_run_goes_from_one_process_to_shards_and_after_a_kill_back_again(folder, classes):
    run = folder / "mixed"
    assert last_checkpoint(run).step == 4
    fit_denoiser(run, classes, 8, shard=True)
    assert_same_state(run, folder / "plain")
    losses = [[row["loss"] for row in read_rows(r)] for r in (run, folder / "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_sharded_classifier_is_the_one_that_unsharded_ranks_train(folder):
    runs = folder / "sharded classifier", folder / "classifier"
    assert_same_state(*runs)
    assert_same_rows(*runs)
    weights = [Classifier.load(run).network.state_dict() for run in runs]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_holds_half_of_the_weights_and_a_pass_keeps_no_quantized_copy(folder, rank):
    found = torch.load(folder / f"pass-{rank}")
    assert found["held"] == [0.5, 0.5]
    assert 0 < found["kept"] < 0.05


def test_learned_scales_get_the_gradients_of_one_process(folder):
    torch.testing.assert_close(*torch.load(folder / "pass-0")["gradients"], rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(
    ("way", "message"),
    [("calls", "branches at blocks.1"), ("adds", "branches at offset"), ("reads", "outside that")],
)
def test_a_network_that_cannot_be_sharded_is_refused_on_every_rank(folder, way, message):
    assert all(message in (folder / f"{way}-{rank}").read_text() for rank in (0, 1))
