"""The user's own network and quantizer, and what they mean for a run's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Size, Tensor, nn

from discreta.aquarius.config import Config, ModelSection
from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.custom import GroupFunction, quantizer_with
from discreta.aquarius.lowbit.layers import low_bit_layers, swap_layers, weight_layers
from discreta.aquarius.lowbit.selection import make_lowbit
from discreta.aquarius.storage.any_model import check_fit
from discreta.aquarius.storage.stored import StoredModel
from discreta.config import chosen_keys, flatten
from discreta.console import warn
from discreta.errors import DiscretaError, first_few
from discreta.training.run_folder import folder_of, has_begun, read_record
from discreta.training.supplied import ModuleSource

_KEYS_OF_ANY_NETWORK = {"mode", "group_size", "init_from", "gradient_checkpointing"}
"""The keys under `model` that do not describe a network of ours."""


@dataclass(frozen=True)
class UserCode:
    network: ModuleSource | None = None
    quantizer: GroupFunction | None = None

    def __post_init__(self) -> None:
        if self.quantizer is not None and not callable(self.quantizer):
            raise DiscretaError(
                "quantizer must be a function from groups of weights to their codes and scales, "
                f"and is a {type(self.quantizer).__name__}"
            )


NO_CODE = UserCode()


def check_resume(run: Path, name: str, is_given: bool) -> None:
    """Refuse to go on without the user's `name` if the run began with it, and the reverse."""
    if not has_begun(run):
        return
    if is_given != (name in read_record(run)["identity"]):
        kind = "Discreta's" if is_given else "your own"
        remedy = f"leave {name}= out" if is_given else f"call aquarius.train(config, {name}=...)"
        raise DiscretaError(
            f"{run}: cannot resume with another {name}: it began with {kind}. Nothing was "
            f"changed; {remedy}, or choose another output_dir"
        )


def config_for(network: nn.Module, config: Config) -> Config:
    """Return the config for a user's network, which gets whole pixels and keeps its own mode."""
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise DiscretaError("network has lazy layers, which cannot be packed; give each its size")
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise DiscretaError("network has no parameter to train")
    model = ModelSection(head_channels=0).model_dump(mode="json", exclude=_KEYS_OF_ANY_NETWORK)
    kind = "a network of your own"
    if low_bit_layers(network):
        own = Blueprint.of(network)
        model |= {"mode": own.mode, "group_size": own.group_size}
        kind += f" that is {own.mode} already, in groups of {own.group_size}"
    fixed = dict(flatten({"model": model, "latents.patch": 1}))
    for key, value in chosen_keys(config).items():
        if value is not None and fixed.get(key, value) != value:
            raise DiscretaError(f"{key} has no effect on {kind}; leave it out")
    return config.updated(fixed)


def apply_mode(network: nn.Module, model: ModelSection, quantizer: GroupFunction | None) -> None:
    """Make a network low-bit, in place. One that is so already changes its quantizer at most."""
    if layers := low_bit_layers(network):
        if quantizer is not None:
            own = [layer for name, layer in weight_layers(network).items() if name in layers]
            swap_layers(own, quantizer_with(quantizer, model.mode, model.group_size))
    elif model.mode != "float":
        make_lowbit(network, model.mode, model.group_size, quantizer=quantizer)


def check_network_of(earlier: StoredModel, path: str | None, network: nn.Module | None) -> None:
    """Raise unless `earlier` holds the weights of `network`, or without one a network of ours."""
    if network is None:
        if not earlier.has_user_network:
            return
        raise DiscretaError(
            f"{path} was trained with your own network, which no file holds. Go on from it in "
            "Python, with aquarius.train(config, network=...); docs/aquarius.md has the keys"
        )
    if not earlier.has_user_network:
        raise DiscretaError(f"{path} holds a network of Discreta's; leave network= out")
    if earlier.latent is None:
        check_fit(earlier.file, network, str(path))
    elif wrong := sorted(
        {key for key, _ in _shapes(earlier.latent) ^ _shapes(network.state_dict())}
    ):
        raise DiscretaError(f"{path} does not fit this network, in {first_few(wrong, 3)}")


def _shapes(weights: Mapping[str, Tensor]) -> set[tuple[str, Size]]:
    return {(key, tensor.shape) for key, tensor in weights.items()}


def check_quantizer(
    config: Config, quantizer: GroupFunction | None, earlier: StoredModel | None
) -> None:
    """Raise, or warn, if weights would meet another quantizer than their own unawares."""
    if quantizer is not None and config.model.mode == "float":
        raise DiscretaError("quantizer has no effect with model.mode=float; leave one of them out")
    check_resume(folder_of(config), "quantizer", quantizer is not None)
    is_ours = quantizer is None and config.model.mode != "float"
    if not (is_ours and earlier and earlier.has_user_quantizer):
        return
    path = config.model.init_from
    if earlier.latent is not None:
        raise DiscretaError(
            f"{path} was trained with your own quantizer, which no file holds. Pass it again, with "
            "aquarius.train(config, quantizer=...); or start from the packed model, in the run's "
            "folder model/, and go on with Discreta's quantizer"
        )
    warn(
        f"{path} was trained with your own quantizer; Discreta's goes on from its codes and scales"
    )
