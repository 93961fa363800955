"""Faults and ranks, on real processes."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
import torch
from kill_and_resume import broken_and_unbroken, command, start, wait_until
from ranks import free_port, on_ranks
from support import aquarius_config, didicm_config, flip_bit, last_checkpoint, run_process
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from discreta.aquarius.run import workflow as aquarius
from discreta.didicm.run import workflow as didicm
from discreta.training.checkpoints import Checkpoints
from discreta.training.logs import read_rows
from discreta.training.world import World

MODELS = ["didicm", "aquarius"]
STANDALONE = ["--standalone", "--local-addr", "127.0.0.1"]
OFFLINE = {"didicm": [], "aquarius": ["text.encoder=seeded"]}


@pytest.mark.parametrize("model", MODELS)
def test_a_killed_run_ends_bit_identical_with_every_row_once(model, tmp_path):
    broken, unbroken, _ = broken_and_unbroken(model, 2, tmp_path)
    assert broken == unbroken


@pytest.mark.parametrize("model", MODELS)
def test_a_running_run_refuses_a_second_and_outlasts_a_full_disk_and_a_signal(model, tmp_path, cli):
    run = tmp_path / "run"
    arguments, checkpoints = command(model, run, 100_000), Checkpoints(run)
    process = start(arguments)
    wait_until(checkpoints.steps, process)
    status, _, error = cli(*arguments)
    assert status == 2
    assert "another run is using this folder" in error

    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))  # as on a full disk
    process.join(60)
    assert process.exitcode == 2
    reached = checkpoints.newest_good().step

    process = start(arguments)
    wait_until(lambda: max(checkpoints.steps()) > reached, process)
    for member in [*psutil.Process(process.pid).children(), process]:  # as Slurm signals a job
        os.kill(member.pid, signal.SIGTERM)
    process.join(60)
    assert process.exitcode == 128 + signal.SIGTERM
    last = checkpoints.newest_good().step
    assert [row["step"] for row in read_rows(run)] == list(range(3, last + 1, 3))


@pytest.mark.parametrize("model", MODELS)
def test_ctrl_c_saves_and_each_later_start_resumes_or_is_refused(model, classes):
    run = Path("run")
    arguments, checkpoints = command(model, run, 100_000), Checkpoints(run)
    process = start(arguments)
    wait_until(lambda: len(checkpoints.steps()) > 1, process)
    os.kill(process.pid, signal.SIGINT)
    process.join(60)
    assert process.exitcode == 128 + signal.SIGINT
    *_, before, last = checkpoints.steps()

    status, error = run_process(*arguments, f"data.path={classes}", *OFFLINE[model])
    assert (status, checkpoints.steps()[-1]) == (2, last)
    assert "cannot resume with another model or data set" in error

    flip_bit(checkpoints.path(last))
    status, error = run_process(*arguments, "optimizer.lr=1e30", "optimizer.warmup_steps=0")
    assert f"using the checkpoint of step {before}" in error
    assert "and is now 1e+30" in error
    assert status == 2
    assert "not finite" in error
    assert checkpoints.newest_good().step == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((model, "train.steps=true"), "'train.steps' is 'true'") for model in MODELS),
        *(((model, "device=cuda:99"), "use the device auto or cpu") for model in MODELS),
        (("aquarius", "text.encoder=no/such-model"), "give its folder"),
        (("didicm", "model.backbone=resnet10t.c3_in1k", "model.pretrained=true"), "the network"),
    ],
)
def test_a_mistake_ends_the_process_before_any_work(arguments, message):
    status, error = run_process(arguments[0], "train", *arguments[1:])
    assert status == 2
    assert message in error
    assert "Traceback" not in error
    assert not Path("runs").exists()


def torchrun(model, config, *options):
    (file := Path(f"{uuid.uuid4()}.yaml")).write_text(config.to_yaml())
    launcher = [sys.executable, "-m", "torch.distributed.run", *map(str, options)]
    arguments = ["-m", "discreta", model, "train", "--config", file]
    return subprocess.Popen([*launcher, *arguments], env={**os.environ, "OMP_NUM_THREADS": "1"})


def test_gradients_are_exchanged_once_a_step_however_many_parts_it_has(classes, monkeypatch):
    rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": free_port()}
    for name, value in {**rank, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    exchanges, parallel = [], World.parallel

    def count(state, bucket):
        exchanges.append(bucket.is_last())
        return allreduce_hook(state, bucket)

    def counting(world, model):
        wrapped = parallel(world, model)
        wrapped.register_comm_hook(None, count)
        return wrapped

    monkeypatch.setattr(World, "parallel", counting)
    didicm.fit(didicm_config("run", classes, {"train.steps": 4, "train.accumulation": 3}))
    assert sum(exchanges) == 4


def finish(*launchers):
    try:
        return [launcher.wait(150) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()


def test_two_nodes_with_their_own_copies_of_the_data_match_one_process(captioned):
    keys = {"train.batch_size": 5, "train.log_every": 1, "model.mode": "float"}
    one = aquarius.fit(aquarius_config("one", captioned, keys))[0]
    port = free_port()
    copies = [captioned, shutil.copytree(captioned, "copy")]  # whose files have other times
    configs = [aquarius_config("two", data, {**keys, "train.accumulation": 2}) for data in copies]
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    nodes = [torchrun("aquarius", configs[rank], *options, "--node-rank", rank) for rank in (0, 1)]
    assert finish(*nodes) == [0, 0]
    for alone, shared in zip(read_rows(one), read_rows(Path("two")), strict=True):
        assert shared == pytest.approx(alone, rel=1e-3)
    weights = [last_checkpoint(run).weights["conv_in.weight"] for run in (one, Path("two"))]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_a_dead_rank_restarts_the_job_and_another_number_of_ranks_resumes_it(classes):
    keys = {"train.steps": 60, "train.checkpoint_every": 5, "train.log_every": 10}
    keys["data.validation_share"] = 0.15  # nine images, for two ranks
    options = [*STANDALONE, "--nproc-per-node", 2, "--max-restarts", 1]
    launcher = torchrun("didicm", didicm_config("run", classes, keys), *options)
    launcher.is_alive = lambda: launcher.poll() is None
    wait_until(Checkpoints(Path("run")).steps, launcher)
    psutil.Process(launcher.pid).children()[-1].kill()
    assert finish(launcher) == [0]
    run = didicm.fit(didicm_config("run", classes, {**keys, "train.steps": 70}))[0]
    rows = read_rows(run)
    assert [row["step"] for row in rows] == list(range(10, 71, 10))
    assert [row["val_count"] for row in rows[-2:]] == [9, 9]


def test_two_ranks_agree_on_the_steps_of_a_time_budget(classes):
    config = didicm_config("run", classes, {"train.minutes": 0.005, "train.shard": True})
    assert on_ranks(2, didicm.fit, config) == [0, 0]
    steps = type(config).load("run/config.yaml").train.steps
    assert read_rows(Path("run"))[-1]["step"] == last_checkpoint(Path("run")).step == steps


@pytest.mark.cuda
@pytest.mark.real_gpu("NCCL")
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    ("model", "config"), [("didicm", didicm_config), ("aquarius", aquarius_config)]
)
def test_torchrun_trains_over_nccl(model, config, shard, classes):
    keys = {"device": "cuda", "train.accumulation": 2, "train.shard": shard}
    options = [*STANDALONE, "--nproc-per-node", "gpu"]
    assert finish(torchrun(model, config("run", classes, keys), *options)) == [0]
    assert read_rows(Path("run"))[-1]["step"] == 4
