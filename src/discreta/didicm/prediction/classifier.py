"""A trained model with its class names, preprocessing and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from discreta.config import as_stored
from discreta.devices import resolve_device
from discreta.didicm.config import Config
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.networks.backbones import build_network
from discreta.didicm.networks.conditioning import ScoreNetwork
from discreta.didicm.prediction.calibration import Calibration
from discreta.didicm.prediction.inference import infer
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, existing
from discreta.tensor_file import Format

CLASSIFIER = Format("discreta.classifier", 1)
FILE_NAME = "classifier.safetensors"
_SCORES = "calibration/true_probabilities"


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Get one from `Classifier.load`. Images are files, folders, bytes, PIL images or arrays."""

    network: nn.Module
    classes: list[str]
    config: Config
    """That of the run, with every default filled in."""
    calibration: Calibration = field(default_factory=Calibration)
    step: int = 0
    data_fingerprint: str | None = None
    """Of the run's splits, if the config alone can make them again."""

    @classmethod
    def load(
        cls, run: PathLike, device: str | torch.device = "auto", network: nn.Module | None = None
    ) -> Self:
        """Open a run's folder, its `model/` folder, or the file in that.

        A model that was trained on your own `network` needs one of the same shape to load into.
        """
        path, target = _find(existing(run)), resolve_device(device)
        weights, stored = CLASSIFIER.read(path)
        try:
            config = Config(**as_stored(Config, stored["run"]))
            classes = [str(name) for name in stored["classes"]]
            calibration = Calibration(float(stored["temperature"]), weights.pop(_SCORES).numpy())
            step, fingerprint = stored["step"], stored["data_fingerprint"]
            model = config.model.model_copy(update={"pretrained": False})
            arguments = (model, len(classes), Preprocessing.of(config).size, network)
            if network is None:  # the declared sizes must be the stored ones, before any is made
                with torch.device("meta"):
                    build_network(*arguments).load_state_dict(weights, assign=True)
            with torch.random.fork_rng(devices=[]):
                built = build_network(*arguments)
            built.load_state_dict(weights)
        except (DiscretaError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DiscretaError(f"{path}: cannot load the model: {first_line(error)}") from error
        return cls(built.to(target).eval(), classes, config, calibration, step, fingerprint)

    def save(self, folder: PathLike) -> None:
        scores = torch.tensor(self.calibration.true_probabilities)
        tensors = {name: t.to("cpu", copy=True) for name, t in self.network.state_dict().items()}
        stored = {
            "classes": self.classes,
            "temperature": self.calibration.temperature,
            "step": self.step,
            "data_fingerprint": self.data_fingerprint,
            "run": self.config.model_dump(mode="json"),
        }
        CLASSIFIER.write(Path(folder, FILE_NAME), {**tensors, _SCORES: scores}, stored)

    def predict_proba(self, images: Sequence[Any], batch_size: int | None = None) -> np.ndarray:
        """Return the probabilities [N, K], in the order of `classes`."""
        return self.calibration.temper(infer(self, images, batch_size).probs)

    def predict(self, images: Sequence[Any], batch_size: int | None = None) -> list[str]:
        return [self.classes[i] for i in infer(self, images, batch_size).probs.argmax(1)]

    def predict_sets(
        self, images: Sequence[Any], coverage: float | None = None, batch_size: int | None = None
    ) -> list[list[str]]:
        """Return for each image the classes, likeliest first, of a conformal prediction set."""
        chosen = self.config.calibration.coverage if coverage is None else coverage
        sets = self.calibration.sets(infer(self, images, batch_size).probs, chosen)
        return [[self.classes[i] for i in members] for members in sets]

    def with_sampler(self, **settings: Any) -> Self:
        """Return this model with other `sampler` keys, such as `method="cl", steps=2`.

        The calibration holds for the sampler that it was fitted with, so another has none.
        """
        config = self.config.updated({"sampler": settings})
        if config.sampler.model_dump() == self.config.sampler.model_dump():
            return self
        if not isinstance(self.network, ScoreNetwork):
            raise DiscretaError("this model was trained with cross-entropy, and has no sampler")
        return replace(self, config=config, calibration=Calibration())

    def __repr__(self) -> str:
        return f"<Classifier: {self.config.model.backbone}, {len(self.classes)} classes>"


def _find(run: Path) -> Path:
    for path in (run, run / FILE_NAME, run / "model" / FILE_NAME):
        if path.is_file():
            return path
    raise DiscretaError(
        f"{run}: no model/{FILE_NAME} here. If its training was interrupted, run it again to finish"
    )
