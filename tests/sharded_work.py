"""What the two ranks of test_sharding.py do, in a module that their processes can import."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import aquarius_config, didicm_config
from torch import nn

from discreta import DiscretaError
from discreta.aquarius.lowbit.layers import learn_scales
from discreta.aquarius.lowbit.selection import make_lowbit
from discreta.aquarius.run import workflow as aquarius
from discreta.aquarius.run.user_code import UserCode
from discreta.cli import main
from discreta.didicm.run import workflow as didicm
from discreta.training import checkpoints
from discreta.training.placement import needs_weights, place
from discreta.training.shards import local, whole
from discreta.training.world import allow_unused_parameters, join_world


class Denoiser(nn.Module):
    """It has odd counts of rows, a single number, a tied weight and an unused one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 33, 3, padding=1).to(memory_format=torch.channels_last)
        self.blocks = nn.ModuleList(nn.Linear(33, 33) for _ in range(5))
        self.blocks[4].weight = self.blocks[3].weight
        self.last = nn.Linear(33, 3)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.spare = nn.Parameter(torch.ones(1))
        make_lowbit(self.blocks[:3], "ternary", 32)

    def forward(self, x, timesteps, context, mask):
        x = self.first(x).movedim(1, 3)
        for block in self.blocks:
            x = x + block(x).tanh_()
        return self.gain * self.last(x).movedim(3, 1)


def fit_denoiser(run, data, steps, shard):
    keys = {"train.steps": steps, "train.shard": shard, "train.batch_size": 5}
    keys |= {"train.accumulation": 2, "train.log_every": 1}
    keys |= {"optimizer.decay_steps": 8, "optimizer.clip_norm": 0.1}
    keys |= {"optimizer.name": "muon", "latents.patch": 1}
    values = aquarius_config(run, data, keys).model_dump(exclude_unset=True, exclude={"model"})
    return aquarius.fit(aquarius.Config(**values), code=UserCode(Denoiser))[0]


def fit_classifier(run, data, shard):
    keys = {"train.shard": shard, "train.steps": 2, "optimizer.name": "lamb"}
    didicm.fit(didicm_config(run, data, keys))


def convert(source, run, shard):
    keys = ["device=cpu", "teacher.steps=2", "evaluation.backend=dense", "evaluation.count=2"]
    keys += ["conversion.samples=12", "conversion.calibration=0", "optimizer.name=muon"]
    keys += ["train.steps=4", "train.log_every=1", "train.checkpoint_every=2"]
    keys += ["train.batch_size=12", "train.precision=fp32", f"train.shard={shard}"]
    main(["aquarius", "convert", source, "--out", str(run), *keys])


class Straying(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way = way
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.offset = nn.Parameter(torch.zeros(4))
        allow_unused_parameters(self)

    def forward(self, x):
        x = self.blocks[0](x)
        if self.way == "reads":
            return x @ self.blocks[1].weight
        if dist.get_rank():
            return x
        return self.blocks[1](x) if self.way == "calls" else x + self.offset


def note_refusals(world):
    for way in ("calls", "adds", "reads"):
        placement = place(Straying(way), world, shard=True)
        with pytest.raises(DiscretaError) as refusal, placement.one_pass(is_last=True):
            placement.parallel(torch.ones(4))
        Path(f"{way}-{world.rank}").write_text(str(refusal.value))


def note_a_pass(world):
    """Write the gradients of learned scales, and the shares of their model that a rank holds."""
    torch.manual_seed(0)
    model = make_lowbit(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), "ternary", 32)
    learn_scales(model)
    plain, inputs, kept = copy.deepcopy(model), torch.randn(2, 1, 64), []
    plain(inputs).square().mean().backward()
    if not needs_weights(world, shard=True):
        model.to("meta")
    twin = place(model, world, shard=True).twin()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        output = model(inputs[world.rank])
    output.square().mean().backward()
    size = sum(weight.nbytes for weight in plain.parameters())
    found = {
        "held": [sum(local(w).nbytes for w in m.parameters()) / size for m in (model, twin)],
        "kept": sum(tensor.nbytes for tensor in kept) / size,
        "gradients": [[whole(w.grad) for w in m.parameters()] for m in (model, plain)],
    }
    torch.save(found, f"pass-{world.rank}")


def die_while_saving(run):
    """The second rank is killed when the first has written a part of the checkpoint of step 4."""
    gather = checkpoints.whole

    def dying(tensor):
        partial = next(Path(run).glob("checkpoints/.step-00000004*/*"), None)
        if dist.get_rank() and partial and partial.stat().st_size:
            os.kill(os.getpid(), signal.SIGKILL)
        return gather(tensor)

    checkpoints.whole = dying


def work(classes):
    with join_world("cpu") as world:
        note_refusals(world)
        note_a_pass(world)
        fit_classifier("classifier", classes, shard=False)
        fit_classifier("sharded classifier", classes, shard=True)
        fit_denoiser("sharded", classes, 8, shard=True)
        convert("ddpm", "sharded ddpm", shard=True)
        die_while_saving("killed")
        convert("dit", "killed", shard=True)
