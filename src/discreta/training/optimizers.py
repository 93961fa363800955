"""Optimizers, their learning-rate schedule, and their state as named tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from discreta.training.config import OptimizerSection
from discreta.training.muon import Muon, is_hidden_matrix
from discreta.training.shards import fill


@dataclass(frozen=True)
class WarmupCosine:
    peak: float
    warmup_steps: int
    decay_steps: int
    final_ratio: float

    @classmethod
    def of(cls, config: OptimizerSection, steps: int, steps_per_epoch: float) -> "WarmupCosine":
        warmup = steps // 20 if config.warmup_steps is None else config.warmup_steps
        if config.warmup_epochs is not None:
            warmup = round(config.warmup_epochs * steps_per_epoch)
        length = config.decay_steps or steps
        peak = config.lr * min(1, length / config.full_lr_steps)
        return cls(peak, warmup, length, config.final_lr_ratio)

    def __call__(self, step: int) -> float:
        """Return the learning rate of a step, counted from 0."""
        if step < self.warmup_steps:
            return self.peak * (step + 1) / self.warmup_steps
        done = min(1, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        cosine = (1 + math.cos(math.pi * done)) / 2
        return self.peak * (self.final_ratio + (1 - self.final_ratio) * cosine)


def build_optimizer(
    model: nn.Module, config: OptimizerSection, dtype: torch.dtype = torch.float32
) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    hidden = [p for p in trained if config.name == "muon" and is_hidden_matrix(p)]
    trained = [p for p in trained if not (hidden and is_hidden_matrix(p))]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.name == "lamb":
        from timm.optim import Lamb  # timm takes seconds to import

        return Lamb(groups, config.lr, betas=config.betas, max_grad_norm=None)
    adamw = torch.optim.AdamW(groups, config.lr, config.betas, fused=config.fused or None)
    return Muon(hidden, config.weight_decay, adamw, dtype) if hidden else adamw


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Return the moments and step counts by parameter name.

    The hyper-parameters are left out on purpose: after a resume, the config's are in effect.
    """
    state = {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    for index, group in enumerate(optimizer.param_groups):
        if "step" in group:  # LAMB counts by group
            state[f"{index}/group_step"] = torch.as_tensor(group["step"])
    return state


def load_optimizer_state(
    optimizer: Optimizer, model: nn.Module, state: Mapping[str, Tensor]
) -> None:
    parameters = dict(model.named_parameters())
    moments = {}
    for stored, value in state.items():
        name, _, key = stored.rpartition("/")
        if key == "group_step":
            optimizer.param_groups[int(name)]["step"] = value.clone()
        elif key == "step":
            device = parameters[name].device if optimizer.defaults.get("fused") else "cpu"
            optimizer.state[parameters[name]][key] = value.to(device, copy=True)
        else:  # fused kernels need the moments in the parameter's own memory format
            moments[stored] = torch.empty_like(parameters[name])
            optimizer.state[parameters[name]][key] = moments[stored]
    fill(moments, state)
