"""A UNet that runs from its packed file, and never exists dense unless its backend is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from discreta.aquarius import backends
from discreta.aquarius.backends.base import HalfLayer
from discreta.aquarius.lowbit.layers import weight_layers
from discreta.aquarius.storage.model_file import FILE_NAME, ModelFile, find_model_file
from discreta.console import note, warn
from discreta.devices import resolve_device
from discreta.errors import first_few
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
        name, compute = backends.choose(backend, file.mode, device, dtype)
        if backend == "auto":
            note(f"backend: {name}, in {str(compute).removeprefix('torch.')} on {device}")
        unet = file.blueprint.skeleton(cls)
        packed = file.blueprint.low_bit(unet)
        # Largest first, so that the largest temporaries come while little is resident.
        layers = sorted(weight_layers(unet).items(), key=lambda item: -item[1].weight.numel())
        for layer_name, layer in layers:
            if layer_name in packed:
                weight = file.quantized(layer_name, layer.weight.shape, device)
                built = backends.BACKENDS[name].build(layer, weight, compute)
            else:
                stored = file.unquantized(f"{layer_name}.weight")
                built = HalfLayer(layer, stored.to(device), compute)
            unet.set_submodule(layer_name, built)
        # What remains on the meta device is small: biases and norms.
        for key, _ in list(unet.named_parameters()):
            owner, _, attribute = key.rpartition(".")
            value = nn.Parameter(file.tensors[key].to(device, compute), requires_grad=False)
            setattr(unet.get_submodule(owner), attribute, value)
        if detours := [n for n in packed if unet.get_submodule(n).is_detour]:
            warn(
                f"the {name} kernel cannot take these shapes, so they are unpacked: "
                f"{first_few(detours)}"
            )
        unet.file, unet.backend, unet._request = file, name, (backend, dtype)
        return unet.eval()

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
            self.__dict__.update(vars(self.build(self.file, backend, probe.device, dtype)))
        return self

    def save_pretrained(self, save_directory: PathLike, **_: Any) -> None:
        self.file.write(Path(save_directory, FILE_NAME))

    def resident_bytes(self) -> int:
        """Return the size of the weights that this backend keeps on its device."""
        hidden = sum(getattr(module, "opaque_bytes", 0) for module in self.modules())
        return hidden + sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))


def as_model_file(unet: UNet2DConditionModel) -> ModelFile:
    """Return a UNet's packed form. A loaded one has it already, and must not be quantized again."""
    return unet.file if isinstance(unet, PackedUNet) else ModelFile.from_unet(unet)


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
