"""Models that earlier runs left behind: finished ones, and checkpoints."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from discreta.aquarius.lowbit.blueprint import Blueprint
from discreta.aquarius.lowbit.packed_file import ATTACHED, PACKED
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile, find_model_file
from discreta.errors import DiscretaError
from discreta.files import PathLike, existing
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.run_folder import enclosing_run, read_record

PASSED_OVER = "passed_over"
"""In a rounded model's `training`: the step of the student in whose place `convert` kept it."""


@dataclass(frozen=True)
class StoredModel:
    file: ModelFile
    encoders: FrozenEncoders
    latent: dict[str, Tensor] | None = None
    """A checkpoint's averaged, full-precision weights. `file` then has no tensors yet."""

    @classmethod
    def open(cls, path: PathLike) -> "StoredModel":
        """Open a checkpoint, a model folder, a packed file, or a run.

        A run stands for its newest checkpoint, unless `convert` found its rounded model better.
        """
        path, run = existing(path), enclosing_run(path)
        if run and path.is_file() and path.resolve().parent.name == "checkpoints":
            return cls._from_checkpoint(run, Checkpoint.read(path))
        newest = Checkpoints(path).newest_good() if run == path else None
        if newest and newest.step != _step_passed_over(path):
            return cls._from_checkpoint(path, newest)
        location = find_model_file(path)
        file = ModelFile.read(location)
        return cls(file, FrozenEncoders.find(file, location))

    @classmethod
    def _from_checkpoint(cls, run: Path, checkpoint: Checkpoint) -> "StoredModel":
        record = read_record(run)
        if "aquarius" not in record:
            raise DiscretaError(f"{run}: not an Aquarius run")
        file = ModelFile.from_header(record["aquarius"], {})
        file = replace(file, training={**file.training, "step": checkpoint.step})
        return cls(file, FrozenEncoders.find(file, run / "model" / FILE_NAME), checkpoint.weights)

    @property
    def has_user_network(self) -> bool:
        return self.file.blueprint.family.model_class is None

    @property
    def has_user_quantizer(self) -> bool:
        return "quantizer" in self.file.training

    def digest(self) -> str:
        """Return a hash of the UNet's weights."""
        digest = hashlib.sha256()
        for key, tensor in sorted((self.latent or self.file.tensors).items()):
            if not key.startswith(ATTACHED):
                digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def latent_weights(self) -> dict[str, Tensor]:
        """Return weights to train on from. Learned scales pass into the weights' sizes."""
        if self.latent and not self.file.blueprint.trains_on(self.latent):
            return self.packed().latent_weights()
        return self.latent or self.file.latent_weights()

    def weights_for(self, blueprint: Blueprint, network: nn.Module) -> dict[str, Tensor]:
        """Return the weights from which `network`, which has this blueprint, starts."""
        if self.file.mode == "float" and not self.has_user_network:
            return blueprint.latent(self.latent_weights())
        if self.latent:
            return self.latent if self.has_user_network else self.latent_weights()
        module = network if self.has_user_network else None
        if blueprint.mode == "float":
            return self.file.dense_weights(module)
        return self.file.latent_weights(module, blueprint.quantizer)

    def packed(self, mode: str | None = None) -> ModelFile:
        """Return the packed model. `mode` quantizes one that was trained in full precision."""
        file, mode = self.file, mode or self.file.mode
        if mode != file.mode and file.mode != "float":
            raise DiscretaError(f"this model is {file.mode}; only a float one takes another mode")
        if self.latent is None and mode == file.mode:
            return file
        if self.has_user_network or self.has_user_quantizer:
            return self._exported(mode)
        weights = self.latent or file.latent_weights()
        blueprint = replace(file.blueprint, mode=mode)
        if mode != file.mode:  # its weights may be low-bit already
            blueprint = blueprint.fitted(weights)
            weights = blueprint.latent(weights)
        packed = ModelFile.from_weights(blueprint, weights)
        return replace(packed, pipeline=file.pipeline, training=file.training)

    def _exported(self, mode: str) -> ModelFile:
        """Return what the run itself packed, at a time when it had the user's code."""
        name = "network" if self.has_user_network else "quantizer"
        path = self.encoders.location
        step = self.file.training.get("step")
        if mode != self.file.mode:
            keys = f"model.init_from and model.mode={mode}"
        elif path and path.is_file() and (file := ModelFile.read(path)).training["step"] == step:
            return file
        else:
            keys = "train.steps at the step of its newest checkpoint, which packs that one"
        raise DiscretaError(
            f"packing these weights needs your own {name}, which no file holds. Call "
            f"aquarius.train(config, {name}=...) with {keys}"
        )


def _step_passed_over(run: Path) -> int | None:
    with suppress(DiscretaError):  # `pack` is also the cure for a model that is missing or damaged
        return PACKED.peek(run / "model" / FILE_NAME)["training"].get(PASSED_OVER)
    return None
