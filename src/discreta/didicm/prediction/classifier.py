"""A trained model with its class names, preprocessing and calibration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from discreta.config import flatten
from discreta.devices import resolve_device
from discreta.didicm.config import PLACES, Config
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.diffusion.forward import Process
from discreta.didicm.diffusion.rate_matrix import RateMatrix
from discreta.didicm.diffusion.uniform import UNIFORM
from discreta.didicm.migrations import CLASSIFIER
from discreta.didicm.networks.backbones import OWN, architecture_of, build_network
from discreta.didicm.networks.conditioning import PooledHead
from discreta.didicm.prediction.calibration import Calibration
from discreta.didicm.prediction.inference import infer
from discreta.didicm.prediction.novelty import NoveltyDetector
from discreta.errors import DiscretaError, first_line
from discreta.files import PathLike, existing
from discreta.training.run_folder import enclosing_run, read_record
from discreta.training.supplied import ModuleSource, module_to_load

FILE_NAME = "classifier.safetensors"
_SCORES = "calibration/true_probabilities"
_LABELS = "calibration/labels"
_NOVELTY = "novelty/"
_LEARNED = "data/learned"
_RATES = "diffusion/rates"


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
    shares: np.ndarray | None = None
    """Of the classes in training, if the probabilities are to be those for equal shares."""
    novelty_detector: NoveltyDetector | None = None
    network_identity: Mapping[str, str] = field(default_factory=dict)
    """Of the user's own network or backbone, if it was trained on one."""
    learned: np.ndarray | None = None
    """Digests of the images that it has learned from, beginning with its training split's."""
    learned_sizes: Sequence[int] = (0, 0)
    """How many of those are of its training split, and of its calibration split. The rest trained
    the weights that it started from."""
    process: Process = UNIFORM

    @classmethod
    def load(
        cls,
        run: PathLike,
        device: str | torch.device = "auto",
        network: ModuleSource | None = None,
        page: int | None = None,
        *,
        backbone: ModuleSource | None = None,
    ) -> Self:
        """Open a run's folder, its `model/` folder, or the file in that.

        A model of your own `network` or `backbone` needs it again, and loads into a copy.
        `page` is the one to read of a TIFF that has several, by default as in training.
        """
        path, target = _find(existing(run)), resolve_device(device)
        weights, stored = CLASSIFIER.read(path)
        try:
            config = _with_places(Config.from_stored(stored["run"]), enclosing_run(path))
            identity = stored["network_identity"]
            own = _own_module(config, {"network": network, "backbone": backbone}, identity)
            is_uniform = config.diffusion.process == "uniform"
            process = UNIFORM if is_uniform else RateMatrix(weights.pop(_RATES))
            learned = weights.pop(_LEARNED).numpy().view(np.uint64) if _LEARNED in weights else None
            classes = [str(name) for name in stored["classes"]]
            labels = weights.pop(_LABELS).numpy() if _LABELS in weights else None
            scores = weights.pop(_SCORES).numpy()
            calibration = Calibration(float(stored["temperature"]), scores, labels)
            shares = stored["shares"] and np.array(stored["shares"], np.float32)
            detector = None
            if names := [name for name in weights if name.startswith(_NOVELTY)]:
                fields = {name.removeprefix(_NOVELTY): weights.pop(name) for name in names}
                detector = NoveltyDetector(threshold=float(stored["novelty_threshold"]), **fields)
            step, fingerprint = stored["step"], stored["data_fingerprint"]
            model = config.model.model_copy(update={"pretrained": False})
            size, architecture = Preprocessing.of(config).size, stored["architecture"]
            build = partial(build_network, model, len(classes), size, own, architecture)
            built = _filled(build, weights, is_ours=own is None)
        except (DiscretaError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DiscretaError(f"{path}: cannot load the model: {first_line(error)}") from error
        built = built.to(target).eval()
        if page is not None:
            config = config.updated({"data.page": page})
        return cls(
            built,
            classes,
            config,
            calibration,
            step,
            fingerprint,
            shares,
            detector,
            identity,
            learned,
            stored.get("learned_sizes", (0, 0)),
            process,
        )

    @property
    def trained_on(self) -> np.ndarray | None:
        """The digests of the images behind its trunk's weights, if it has a record of them."""
        if self.learned is None:
            return None
        train, calibration = self.learned_sizes
        own = self.learned[: 0 if self.config.model.frozen else train]
        return np.concatenate([own, self.learned[train + calibration :]])

    @property
    def kept_in_training(self) -> np.ndarray | None:
        """What `make_splits` needs, beside the config, to carve this model's splits again."""
        if self.learned is None or not self.config.data.carve_unseen:
            return None
        return self.learned[sum(self.learned_sizes) :]

    def save(self, folder: PathLike) -> None:
        tensors = {name: t.to("cpu", copy=True) for name, t in self.network.state_dict().items()}
        tensors[_SCORES] = torch.tensor(self.calibration.true_probabilities)
        if self.calibration.labels is not None:
            tensors[_LABELS] = torch.tensor(self.calibration.labels, dtype=torch.int32)
        if self.novelty_detector:
            tensors |= {_NOVELTY + name: t for name, t in self.novelty_detector.tensors.items()}
        if self.learned is not None:
            tensors[_LEARNED] = torch.tensor(self.learned.view(np.int64))
        if isinstance(self.process, RateMatrix):
            tensors[_RATES] = self.process.rates
        stored = {
            "classes": self.classes,
            "temperature": self.calibration.temperature,
            "step": self.step,
            "data_fingerprint": self.data_fingerprint,
            "shares": None if self.shares is None else self.shares.tolist(),
            "novelty_threshold": self.novelty_detector and self.novelty_detector.threshold,
            "architecture": architecture_of(self.network),
            "network_identity": self.network_identity,
            "learned_sizes": self.learned_sizes,
            "run": self.config.shareable().model_dump(mode="json"),
        }
        CLASSIFIER.write(Path(folder, FILE_NAME), tensors, stored)

    def predict_proba(self, images: Sequence[Any], batch_size: int | None = None) -> np.ndarray:
        """Return the probabilities [N, K], in the order of `classes`."""
        return self.calibration.temper(infer(self, images, batch_size).probs)

    def predict(self, images: Sequence[Any], batch_size: int | None = None) -> list[str]:
        return [self.classes[i] for i in infer(self, images, batch_size).probs.argmax(1)]

    def predict_sets(
        self,
        images: Sequence[Any],
        coverage: float | None = None,
        batch_size: int | None = None,
        per_class: bool | None = None,
    ) -> list[list[str]]:
        """Return for each image the classes, likeliest first, of a conformal prediction set.

        With `per_class`, the coverage holds for each class. The config has both defaults.
        """
        usual = self.config.calibration
        sets = self.calibration.sets(
            infer(self, images, batch_size).probs,
            usual.coverage if coverage is None else coverage,
            usual.per_class if per_class is None else per_class,
        )
        return [[self.classes[i] for i in members] for members in sets]

    def novelty(self, images: Sequence[Any], batch_size: int | None = None) -> np.ndarray:
        """Return a number for each image, [N], which is higher the less familiar it is.

        5% of images like the training images exceed `novelty_detector.threshold`.
        """
        if not (detector := self.novelty_detector):
            raise DiscretaError(
                "this model is too old for novelty; run its train command again"
                if isinstance(self.network, PooledHead)
                else "novelty needs DiDiCM's default head, or that of the recipe photos"
            )
        found = [np.empty(0, np.float32)]
        infer(self, images, batch_size, observe=lambda _, f: found.append(detector.novelty(f)))
        return np.concatenate(found)

    def embed(self, images: Sequence[Any], batch_size: int | None = None) -> np.ndarray:
        """Return the features that the head classifies, [N, D]."""
        if not isinstance(self.network, PooledHead):
            raise DiscretaError("embed needs DiDiCM's default head, or that of the recipe photos")
        found = [np.empty((0, self.network.fc.in_features), np.float32)]
        infer(self, images, batch_size, observe=lambda _, f: found.append(f.cpu().numpy()))
        return np.concatenate(found)

    def with_sampler(self, **settings: Any) -> Self:
        """Return this model with other `sampler` keys, such as `method="cl", steps=2`.

        The calibration holds for the sampler that it was fitted with, so another has none.
        """
        config = self.config.updated({"sampler": settings})
        if config.sampler.model_dump() == self.config.sampler.model_dump():
            return self
        if self.config.model.objective == "cross_entropy":
            raise DiscretaError("this model was trained with cross-entropy, and has no sampler")
        return replace(self, config=config, calibration=Calibration())

    def __repr__(self) -> str:
        return f"<Classifier: {self.config.model.backbone}, {len(self.classes)} classes>"


def _own_module(
    config: Config, given: Mapping[str, ModuleSource | None], identity: Mapping[str, str]
) -> nn.Module | None:
    """Return a copy of the user's module, which must come in the same argument as to `train`."""
    needed = OWN.get(config.model.backbone, "")
    for name, source in given.items():
        if source is not None and name != needed:
            advice = f"pass {needed}=..." if needed else "it needs no module"
            raise DiscretaError(f"it was not trained with {name}=...; {advice}")
    source = given.get(needed)
    return None if source is None else module_to_load(needed, source, identity)


def _with_places(config: Config, run: Path | None) -> Config:
    """Return a model's config with the whole paths of its folders, if its run records them."""
    if run is None:
        return config
    try:
        recorded = Config.from_stored(read_record(run)["config"])
    except DiscretaError:  # a model needs nothing of its run
        return config
    values = dict(flatten(recorded.model_dump()))
    placed = config.updated({key: values[key] for key in PLACES})
    return placed if placed.shareable().model == config.shareable().model else config


def _filled(
    build: Callable[[], nn.Module], weights: dict[str, torch.Tensor], is_ours: bool
) -> nn.Module:
    """Return the network with these weights. The declared sizes are checked before any is made."""
    if is_ours:
        with torch.device("meta"), _WithoutRandomWeights():
            empty = build()
        shapes = empty.state_dict()
        empty.load_state_dict(weights, assign=True)
        if not any(buffer.is_meta for buffer in empty.buffers()):  # some are computed, not stored
            for name, tensor in empty.state_dict(keep_vars=True).items():
                like = shapes[name]  # out of the file, and into the network's memory format
                room = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
                tensor.data = room.copy_(tensor.data)
            return empty
    with torch.random.fork_rng(devices=[]):
        built = build()
    built.load_state_dict(weights)
    return built


class _WithoutRandomWeights(torch.overrides.TorchFunctionMode):
    """On the meta device, the first normal draw would import torch's compiler, for a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, torch.Tensor.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _find(run: Path) -> Path:
    for path in (run, run / FILE_NAME, run / "model" / FILE_NAME):
        if path.is_file():
            return path
    raise DiscretaError(
        f"{run}: no model/{FILE_NAME} here. If its training was interrupted, run it again to finish"
    )
