"""`train.shard` on two real ranks, which do all their work in one start."""

import signal
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from aquarius import stand_ins
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from ranks import on_ranks
from sharded_work import convert, fit_denoiser, work
from support import TINY_DDPM, last_checkpoint

from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile
from discreta.didicm import Classifier
from discreta.training.logs import read_rows

CLOSE = {"rtol": 1e-3, "atol": 2e-5}
# With one channel in a group, the time's gradient would be rounding alone, which Muon enlarges.
ONE_LEVEL = TINY_DDPM | {"block_out_channels": [32], "norm_num_groups": 4, "mid_block_type": None}
ONE_LEVEL |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, classes):
    with chdir(tmp_path_factory.mktemp("sharding")):
        fit_denoiser("plain", classes, 8, shard=False)
        fit_denoiser("sharded", classes, 2, shard=False)
        stand_ins.dit().save_pretrained("dit")
        DDPMPipeline(UNet2DModel(**ONE_LEVEL), DDPMScheduler()).save_pretrained("ddpm")
        assert on_ranks(2, work, classes, seconds=400) == [1, -signal.SIGKILL]
        return Path.cwd()


def assert_same_state(run, expected):
    found, wanted = last_checkpoint(run), last_checkpoint(expected)
    assert found.step == wanted.step
    torch.testing.assert_close(found.parts, wanted.parts, **CLOSE)


def assert_same_rows(run, expected, start=0):
    for row, wanted in zip(read_rows(run)[start:], read_rows(expected)[start:], strict=True):
        assert row == pytest.approx(wanted, rel=1e-4)


def assert_same_packed_model(*runs):
    files = [next(run.glob(f"model/**/{FILE_NAME}")) for run in runs]
    torch.testing.assert_close(*(ModelFile.read(file).tensors for file in files), **CLOSE)


def test_shards_resume_the_run_of_one_process_and_train_evaluate_and_pack_as_it_does(folder):
    sharded, plain = folder / "sharded", folder / "plain"
    assert_same_state(sharded, plain)
    assert_same_rows(sharded, plain, start=2)  # the second row has the first start's evaluation
    assert_same_packed_model(sharded, plain)
    assert list(sharded.glob("report/**/step-00000008.png"))


def test_a_sharded_conversion_is_that_of_one_process(folder):
    convert(str(folder / "ddpm"), plain := Path("plain"), shard=False)
    sharded = folder / "sharded ddpm"
    assert_same_state(sharded, plain)
    assert_same_rows(sharded, plain)
    assert_same_packed_model(sharded, plain)
    assert (sharded / "report/comparison.png").exists()


def test_one_process_finishes_a_sharded_conversion_that_was_killed_while_it_saved(folder):
    killed, plain = folder / "killed", Path("plain")
    assert last_checkpoint(killed).step == 2
    assert any(key.endswith("log_scales") for key in last_checkpoint(killed).parts["average"])
    convert(str(folder / "dit"), killed, shard=True)
    convert(str(folder / "dit"), plain, shard=False)
    assert_same_state(killed, plain)
    assert_same_rows(killed, plain)
    assert_same_packed_model(killed, plain)


def test_a_sharded_classifier_is_the_one_that_unsharded_ranks_train(folder):
    runs = folder / "sharded classifier", folder / "classifier"
    assert_same_state(*runs)
    assert_same_rows(*runs)
    weights = [Classifier.load(run).network.state_dict() for run in runs]
    torch.testing.assert_close(*weights, **CLOSE)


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
