"""Starting from an earlier run: its settings, and its weights matched to the classes by name."""

import shlex
from pathlib import Path

import numpy as np
import torch
from torch import nn

from discreta.console import note, warn
from discreta.data.content import same_data
from discreta.didicm.config import PREPARATION, Config
from discreta.didicm.data.preprocessing import Preprocessing
from discreta.didicm.data.splits import Splits
from discreta.didicm.networks.backbones import OwnTrunk, architecture_of, build_network
from discreta.didicm.networks.conditioning import BayesHead
from discreta.didicm.prediction.classifier import Classifier
from discreta.errors import DiscretaError, first_few
from discreta.files import existing
from discreta.training.supplied import ModuleSource


def load_earlier(config: Config, backbone: ModuleSource | None) -> tuple[Config, Classifier | None]:
    """Return the config with the earlier model's settings as defaults, and that model."""
    if config.model.init_from is None:
        return config, None
    try:
        path = existing(config.model.init_from).resolve()
        earlier = Classifier.load(path, "cpu", backbone=backbone)
    except DiscretaError as error:
        raise DiscretaError(f"model.init_from: {error}") from None
    theirs, given = earlier.config, config.model.model_fields_set
    model = {"backbone", "width", "pooling", "pretrained", "objective", "frozen"}
    if not config.model.frozen:
        model.add("conditioning")
    inherited = theirs.model_dump(include={"model": model, "data": PREPARATION})
    if theirs.data.crop_rule == "native" and "frozen" in given and not config.model.frozen:
        del inherited["data"]["crop_rule"]  # training needs squares
    if "conditioning" not in given or config.model.conditioning == theirs.model.conditioning:
        inherited["diffusion"] = theirs.diffusion.model_dump(include={"schedule", "sigma_max"})
    config = config.with_defaults(inherited).updated({"model.init_from": path})
    for key in ("backbone", "width"):
        mine = getattr(config.model, key)
        had = getattr(theirs.model, key)
        if getattr(config.shareable().model, key) != getattr(theirs.shareable().model, key):
            setting = shlex.quote(f"model.{key}={'null' if had is None else had}")
            raise DiscretaError(
                f"model.init_from: {path} has model.{key}={had}, and this run has {mine}; "
                f"set {setting}"
            )
    return config, earlier


def warn_of_seen_images(earlier: Classifier, splits: Splits) -> None:
    """Say if images that judge the new model may have trained the earlier one."""
    if (trained := earlier.trained_on) is None:
        is_same = same_data(earlier.data_fingerprint, splits.fingerprint())
        if earlier.step and not is_same:
            warn(
                "the model of model.init_from is too old to list its training images. Any that are "
                "now held out make the figures too good; a test/ folder of new images would not"
            )
    elif count := int(np.isin(splits.final.digests, trained).sum()):
        warn(
            f"the model of model.init_from has trained on {count:,} of the {len(splits.final):,} "
            f"images that give the figures ({splits.final_name}), which makes those too good"
        )


def beside_earlier(config: Config) -> Config:
    """Return the config with another folder, for one whose default folder is the earlier run's."""
    earlier, folder = Path(str(config.model.init_from)), Path(str(config.output_dir))
    if not earlier.is_relative_to(folder.resolve()):
        return config
    return config.updated({"output_dir": f"{folder}-continued"})


def take_over(network: nn.Module, config: Config, classes: list[str], earlier: Classifier) -> None:
    """Give `network` the earlier weights. The rows of a new class keep their random start."""
    old, new = earlier.network.state_dict(), network.state_dict()
    if isinstance(network, BayesHead):  # this head is fitted anew
        new = {name: tensor for name, tensor in new.items() if name.startswith("trunk.")}
    places = {name: i for i, name in enumerate(earlier.classes)}
    kept = [i for i, name in enumerate(classes) if name in places]
    by_class = _by_class(config, len(classes), earlier, network)
    for name, tensor in new.items():
        axes = slice(int(name in by_class), None)
        if name not in old or old[name].shape[axes] != tensor.shape[axes]:
            raise DiscretaError(
                f"model.init_from: {config.model.init_from} has no weights that fit '{name}'; "
                "keep its model.objective, model.conditioning and data.image_size"
            )
        if name in by_class:
            tensor[kept] = old[name][[places[classes[i]] for i in kept]]
        else:
            tensor.copy_(old[name])
    added = [repr(name) for name in classes if name not in places]
    note(f"starting from {config.model.init_from}; new classes: {first_few(added) or 'none'}")
    if lost := [repr(name) for name in places if name not in classes]:
        warn(
            f"the data has no images of {first_few(lost)}, so the new model will not know them. "
            "To keep what was learned, the data must hold the earlier images too"
        )


def _by_class(config: Config, count: int, earlier: Classifier, network: nn.Module) -> set[str]:
    """Return the names of the tensors that have a row for each class: those that grow with one."""
    model = config.model.model_copy(update={"pretrained": False})
    size = Preprocessing.of(config).size
    trunk = getattr(network, "trunk", None)
    own = trunk.module if isinstance(trunk, OwnTrunk) else None
    with torch.device("meta" if own is None else "cpu"):
        wider = build_network(model, count + 1, size, own, architecture_of(earlier.network))
    shapes = {name: tensor.shape for name, tensor in wider.state_dict().items()}
    return {name for name, tensor in network.state_dict().items() if tensor.shape != shapes[name]}
