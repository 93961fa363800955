"""The parts of a model that a user may pass in Python, in place of those that the keys name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from discreta.didicm.config import CUSTOM, CUSTOM_BACKBONE, Config
from discreta.didicm.diffusion.loss import LogitLoss, Noised, ScoreLoss
from discreta.didicm.diffusion.rate_matrix import RateMatrix
from discreta.errors import DiscretaError
from discreta.training.supplied import ModuleSource, Supplied, independent_copy

Rates = RateMatrix | Tensor | ArrayLike
ProcessSource = Rates | Callable[[list[str]], Rates]
"""A rate matrix, or a function that makes one from the classes' names."""


@dataclass(frozen=True)
class Parts:
    """`train` says what each is."""

    network: ModuleSource | None = None
    backbone: ModuleSource | None = None
    loss: ScoreLoss | LogitLoss | None = None
    process: ProcessSource | None = None

    def __post_init__(self) -> None:
        if self.network is not None and self.backbone is not None:
            raise DiscretaError("pass network= or backbone=, not both: a network has its own head")
        if self.loss is not None and (not callable(self.loss) or isinstance(self.loss, type)):
            raise DiscretaError(
                f"loss must be a function or a callable instance, not {self.loss!r}"
            )
        if isinstance(self.loss, nn.Module) and any(
            p.requires_grad for p in self.loss.parameters()
        ):
            raise DiscretaError(
                "loss has parameters, which would not be trained; freeze them, or put them in the "
                "network"
            )

    def named_in(self, config: Config) -> Config:
        """Return the config with keys that say which parts are the user's."""
        if self.network is not None:
            config = config.with_defaults({"diffusion.draws": 1})
        keys = [
            (self.network, "model.backbone", CUSTOM),
            (self.backbone, "model.backbone", CUSTOM_BACKBONE),
            (self.loss, "model.loss", CUSTOM),
            (self.process, "diffusion.process", CUSTOM),
        ]
        if self.process is not None and config.diffusion.process == "ordinal":
            raise DiscretaError("pass process= or set diffusion.process=ordinal, not both")
        return config.updated({key: value for part, key, value in keys if part is not None})

    def check_against(self, config: Config) -> None:
        """Refuse a config, such as that of a resumed run, whose own parts were not passed."""
        for name, key, value in [
            ("loss", "model.loss", config.model.loss),
            ("process", "diffusion.process", config.diffusion.process),
        ]:
            if value == CUSTOM and getattr(self, name) is None:
                raise DiscretaError(
                    f"{config.output_dir}: this run has {key}={CUSTOM}; pass its {name}=... in "
                    "Python, or start another run in another output_dir"
                )

    def module(self, seed: int) -> Supplied | None:
        """Return the run's own copy of the network or the backbone."""
        if self.network is not None:
            return Supplied.of("network", self.network, seed)
        return None if self.backbone is None else Supplied.of("backbone", self.backbone, seed)


@dataclass(frozen=True)
class OwnLoss:
    """A user's loss, held to its contract."""

    function: Callable[..., object]

    @classmethod
    def on(cls, device: torch.device, loss: ScoreLoss | LogitLoss) -> Self:
        """A module's buffers, such as class weights, go to the device in a copy."""
        return cls(
            independent_copy("loss", loss).to(device) if isinstance(loss, nn.Module) else loss
        )

    def __call__(self, output: Tensor, target: Noised | Tensor) -> Tensor:
        is_noised = isinstance(target, Noised)
        call = "loss(log_score, noised)" if is_noised else "loss(logits, p0)"
        try:
            with torch.autocast(output.device.type, enabled=False):
                losses = self.function(output, target)
        except (TypeError, AttributeError) as error:
            raise DiscretaError(f"this model calls {call}, which fails: {error}") from error
        shapes = [(len(output),)] if is_noised else [(len(output),), ()]
        if not isinstance(losses, Tensor) or losses.shape not in shapes:
            found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise DiscretaError(
                f"{call} must return a tensor with a loss for each row, [{len(output)}], "
                f"and returns {found}"
            )
        if not losses.requires_grad:
            raise DiscretaError(f"{call} has no gradient; compute it from its first argument")
        return losses
