"""Whether a run's checkpoints will fit on its disk."""

import math
import shutil
from pathlib import Path

from torch import nn

from discreta.errors import DiscretaError
from discreta.files import nearest_existing
from discreta.training.checkpoints import Checkpoints
from discreta.training.config import TrainSection


def check_room(run: Path, model: nn.Module, train: TrainSection, keeps_best: bool) -> int:
    """Return the bytes that checkpoints will add at their peak, or raise if they do not fit."""
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    moments = 2 * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    size = weights * (2 if train.ema_decay else 1) + moments
    # Old ones are pruned only once the new one is complete.
    count, checkpoints = train.keep_checkpoints + keeps_best + 1, Checkpoints(run)
    there = checkpoints.steps()
    to_come = max(1, count - len(there))
    if train.steps:
        left = max(0, train.steps - max(there, default=0))
        periods = {train.eval_every, train.checkpoint_every}
        to_come = min(to_come, sum(math.ceil(left / period) for period in periods))
    free = shutil.disk_usage(nearest_existing(run)).free
    if to_come * size > free:
        raise DiscretaError(
            f"{run}: the checkpoints need {to_come * size / 1e6:,.1f} MB more ({to_come} of "
            f"{size / 1e6:,.1f} MB), and {free / 1e6:,.1f} MB are free; choose an output_dir on a "
            "larger disk, or lower train.keep_checkpoints"
        )
    return to_come * size
