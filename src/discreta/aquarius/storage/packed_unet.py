"""A UNet that runs from its packed file, and never exists dense unless its backend is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from discreta.aquarius import backends
from discreta.aquarius.backends.base import HalfLayer, PackedLayer
from discreta.aquarius.lowbit.layers import weight_layers
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile, find_model_file
from discreta.console import note, warn
from discreta.devices import resolve_device
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike


class PackedUNet(UNet2DConditionModel):
    """`file` is the source of truth: moving or casting the model builds its layers anew."""

    file: ModelFile
    backend: str
    """The backend in use, which is never "auto"."""
    _request: tuple[str, torch.dtype | None]

    @classmethod
    def build(
        cls, file: ModelFile, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> Self:
        choice = backends.choose(backend, file.mode, device, dtype)
        name, compute = choice.name, choice.dtype
        if backend == "auto":
            remark = f" ({choice.remark})" if choice.remark else ""
            note(f"backend: {name}, in {str(compute).removeprefix('torch.')} on {device}{remark}")
        unet = file.blueprint.skeleton(cls)
        packed = file.blueprint.low_bit(unet)
        for layer_name, built in _layers(file, unet, name, device, compute):
            unet.set_submodule(layer_name, built)
        # What remains on the meta device is small: biases and norms.
        for key, _ in list(unet.named_parameters()):
            owner, _, attribute = key.rpartition(".")
            value = file.tensors[key].to(device, compute, copy=True)
            setattr(unet.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))
        if detours := [n for n in packed if unet.get_submodule(n).is_detour]:
            warn(
                f"the {name} kernel cannot take these shapes, so they are unpacked: "
                f"{first_few(detours)}"
            )
        unet.file, unet.backend, unet._request = file, name, (backend, dtype)
        unet.accelerate(unet)
        return unet.eval()

    def accelerate(self, model: nn.Module) -> None:
        """Give this UNet, or its VAE's decoder, the backend's own blocks if it has any."""
        if fuse := backends.BACKENDS[self.backend].fuse:
            fuse(model)

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        return self.conv_in.bias.dtype

    @property
    def device(self) -> torch.device:
        return self.conv_in.bias.device

    def forward(
        self,
        sample: Tensor,
        timestep: Any,
        encoder_hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        sample = sample.to(self.dtype, memory_format=torch.channels_last)
        with torch.no_grad():
            context = encoder_hidden_states.to(self.dtype)
            return super().forward(sample, timestep, context, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serve `.to`, `.cuda`, `.half` and the like. A backend's layout fits one device alone."""
        # No model computes in float64, so this probe shows whether a type was asked for.
        probe_type = torch.float32 if self.device.type == "mps" else torch.float64
        try:
            probe = fn(torch.empty(0, dtype=probe_type, device=self.device))
        except TypeError:  # MPS has no float64
            probe = fn(torch.empty(0, dtype=(probe_type := torch.float32), device=self.device))
        backend, dtype = self._request
        dtype = dtype if probe.dtype == probe_type else probe.dtype
        if probe.device != self.device or (dtype or self.dtype) != self.dtype:
            self.__dict__.update(
                vars(self.build(self.current_file(), backend, probe.device, dtype))
            )
        return self

    def save_pretrained(self, save_directory: PathLike, **_: Any) -> None:
        self.current_file().write(Path(save_directory, FILE_NAME))

    def current_file(self) -> ModelFile:
        """Return `file` with the changes since to its 16-bit tensors. Refuse any other change."""
        file, state, skeleton = self.file, self.state_dict(), self.file.blueprint.skeleton()
        layers = _layers(file, skeleton, self.backend, self.device, self.dtype)
        buffers = (item for name, layer in layers for item in layer.named_buffers(name))
        small = [
            (key, file.tensors[key]) for key, _ in self.named_parameters() if key in file.tensors
        ]
        storable = {key for key, _ in skeleton.named_parameters() if key in file.tensors}
        tensors, refused = dict(file.tensors), []
        for key, before in chain(buffers, small):
            now = state.pop(key, before.new_empty(0))
            if torch.equal(now, before.to(now)):
                continue
            half = now.to("cpu", torch.float16, copy=True)
            fits = key in storable and (half.shape, half.dtype) == (
                tensors[key].shape,
                tensors[key].dtype,
            )
            if fits and half.isfinite().all():
                tensors[key] = half
            else:
                refused.append(key)
        if refused := [*refused, *state]:
            raise DiscretaError(
                f"a packed model cannot keep the changes to {first_few(refused, 3)}: it stores "
                "finite biases, norms and 16-bit layers, and no others. To change low-bit weights, "
                "train on with model.init_from"
            )
        return replace(file, tensors=tensors)

    def resident_bytes(self) -> int:
        """Return the size of the weights that this backend keeps on its device."""
        hidden = sum(getattr(module, "opaque_bytes", 0) for module in self.modules())
        return hidden + sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))


def _layers(
    file: ModelFile, skeleton: nn.Module, backend: str, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, PackedLayer]]:
    """Yield a stand-in for each Linear and Conv2d of the skeleton, made from the file."""
    packed, build = file.blueprint.low_bit(skeleton), backends.BACKENDS[backend].build
    # Largest first, so that the largest temporaries come while little is resident.
    for name, layer in sorted(weight_layers(skeleton).items(), key=lambda x: -x[1].weight.numel()):
        if name in packed:
            yield name, build(layer, file.quantized(name, layer.weight.shape, device), dtype)
        else:
            yield name, HalfLayer(layer, file.unquantized(f"{name}.weight").to(device), dtype)


def as_model_file(unet: UNet2DConditionModel) -> ModelFile:
    """Return a UNet's packed form. A loaded one has it already, and must not be quantized again."""
    return unet.current_file() if isinstance(unet, PackedUNet) else ModelFile.from_unet(unet)


def save_packed(unet: UNet2DConditionModel, path: PathLike, *, compact: bool = False) -> None:
    """Write a UNet from `build_unet` or `load_packed` to one file.

    With `compact`, the time-embedding path is stored in 8 bits.
    """
    file = as_model_file(unet)
    (file.compacted() if compact else file).write(Path(path).expanduser())


def load_packed(
    path: PathLike,
    backend: str = "auto",
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
) -> PackedUNet:
    """Return the UNet of a packed file or model folder. `dtype` is by default the fastest."""
    target = resolve_device(device)
    return PackedUNet.build(ModelFile.read(find_model_file(path)), backend, target, dtype)
