"""Whether a conversion has room, which a user should learn before its hours of work."""

import shutil
from pathlib import Path

from discreta.aquarius.config import Config
from discreta.aquarius.lowbit.backends import total_memory
from discreta.console import warn
from discreta.errors import DiscretaError
from discreta.training.world import World


def warn_of_memory(weights: int, config: Config, world: World) -> None:
    """Warn if the training's state overfills the device. Some systems page, so it may go on."""
    memory, train = total_memory(world.device), config.train
    has = f"and the {world.device.type} device has {memory / 1e9:.1f} GB"
    # The weights, their gradients, the optimizer's moments and any average, all in float32.
    copies = 2 + (1 if config.optimizer.name == "muon" else 2) + bool(train.ema_decay)
    state = 4 * copies * weights / (world.size if train.shard else 1)
    if state > memory:
        warn(
            f"the training will need over {state / 1e9:.1f} GB, {has}. Set train.steps=0 to stop "
            "after the rounding, or train.shard=true under torchrun on more devices; either goes "
            "on from the stages that are done"
        )


def check_disk(run: Path, needed: float, what: str, advice: str) -> None:
    if needed > (free := shutil.disk_usage(run).free):
        raise DiscretaError(
            f"{run}: {what} need about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free; "
            f"{advice}"
        )
