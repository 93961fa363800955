"""DiDiCM: image classification by diffusion over the label (arXiv 2511.20263)."""

from discreta.didicm.classifier import Classifier
from discreta.didicm.config import Config
from discreta.didicm.forward import forward_marginal
from discreta.didicm.loss import score_entropy
from discreta.didicm.network import didirn
from discreta.didicm.samplers import sample_cl, sample_cp, sample_full
from discreta.didicm.schedule import ExponentialSchedule, GeometricSchedule, LogLinearSchedule
from discreta.didicm.workflow import train

__all__ = [
    "Classifier",
    "Config",
    "ExponentialSchedule",
    "GeometricSchedule",
    "LogLinearSchedule",
    "didirn",
    "forward_marginal",
    "sample_cl",
    "sample_cp",
    "sample_full",
    "score_entropy",
    "train",
]
