"""DiDiCM: image classification by diffusion over the label (arXiv 2511.20263)."""

from typing import TYPE_CHECKING, Any

from discreta.didicm.config import Config
from discreta.didicm.diffusion.forward import Process, forward_marginal
from discreta.didicm.diffusion.loss import LogitLoss, Noised, ScoreLoss, score_entropy
from discreta.didicm.diffusion.rate_matrix import RateMatrix
from discreta.didicm.diffusion.samplers import sample_cl, sample_cp, sample_full
from discreta.didicm.diffusion.schedule import (
    ExponentialSchedule,
    GeometricSchedule,
    LogLinearSchedule,
)
from discreta.didicm.networks.didirn import didirn
from discreta.didicm.prediction.classifier import Classifier
from discreta.didicm.prediction.onnx_file import export_onnx
from discreta.didicm.run.results import audit, evaluate
from discreta.didicm.run.study import study
from discreta.didicm.run.workflow import train

if TYPE_CHECKING:
    from discreta.didicm.probe.estimator import DiDiCMClassifier

__all__ = [
    "Classifier",
    "Config",
    "DiDiCMClassifier",
    "ExponentialSchedule",
    "GeometricSchedule",
    "LogLinearSchedule",
    "LogitLoss",
    "Noised",
    "Process",
    "RateMatrix",
    "ScoreLoss",
    "audit",
    "didirn",
    "evaluate",
    "export_onnx",
    "forward_marginal",
    "sample_cl",
    "sample_cp",
    "sample_full",
    "score_entropy",
    "study",
    "train",
]


def __getattr__(name: str) -> Any:
    if name != "DiDiCMClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from discreta.didicm.probe.estimator import DiDiCMClassifier  # scikit-learn takes a second

    return DiDiCMClassifier
