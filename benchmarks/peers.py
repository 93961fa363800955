"""Other ways to run the same model: plain diffusers, torchao's int8 and OpenVINO's."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from full_size import step_inputs
from harness import interleaved
from torch import Tensor

from discreta.aquarius import build_unet
from discreta.aquarius.networks.unet import UNET
from discreta.aquarius.storage.model_file import ModelFile
from discreta.devices import PRECISIONS

Inputs = tuple[Tensor, ...]  # a step's arguments


def plain_unet(path: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """Return diffusers' own model, channels-last, with the file's weights."""
    file = ModelFile.read(path)
    unet = file.blueprint.skeleton()
    weights = {
        key: file.tensors[key].to(device, dtype)
        if key in file.tensors
        else file.quantized(key.removesuffix(".weight"), value.shape, device).dequantize(dtype)
        for key, value in unet.state_dict().items()
    }
    unet.load_state_dict(weights, assign=True)
    return torch.nn.Module.to(unet, memory_format=torch.channels_last).eval().requires_grad_(False)


def fastest_plain_type(device: torch.device) -> torch.dtype:
    """Time a slice of the UNet in each type; the whole would take minutes in an emulated one."""
    unet = build_unet("float", block_out_channels=(256, 512), layers_per_block=1).eval()
    x, t, context = step_inputs(512 if device.type == "cuda" else 64, device=device)
    steps = {}
    for name, dtype in PRECISIONS.items():
        model = torch.nn.Module.to(
            copy.deepcopy(unet), device, dtype, memory_format=torch.channels_last
        )
        steps[name] = partial(model, x.to(dtype), t, context.to(dtype))
    times = interleaved(steps, 20 if device.type == "cuda" else 1)
    print(
        "a two-level UNet in each type:", {name: f"{t * 1e3:.1f} ms" for name, t in times.items()}
    )
    return PRECISIONS[min(times, key=times.__getitem__)]


def torchao_unet(unet: Any) -> Any:
    """Give the linear layers of a plain UNet int8 weights and activations, in place."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    def is_wanted(layer: torch.nn.Module, name: str) -> bool:
        return isinstance(layer, torch.nn.Linear) and UNET.full_precision.isdisjoint(
            name.split(".")
        )

    quantize_(unet, Int8DynamicActivationInt8WeightConfig(), is_wanted)
    return unet


class _SampleAlone(torch.nn.Module):
    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.unet(*inputs).sample


def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # it then uses a stub, and sends nothing
    import openvino

    return openvino


def openvino_file(path: Path, examples: Sequence[Inputs]) -> Path:
    """Return the model with int8 weights and activations, from `nncf.quantize`'s defaults."""
    openvino, out = _openvino(), path.with_suffix(".int8.xml")
    if not out.exists():
        import nncf

        unet = _SampleAlone(plain_unet(path, torch.device("cpu"), torch.float32))
        model = openvino.convert_model(unet, example_input=examples[0])
        data = nncf.Dataset(
            [[tensor.contiguous().numpy() for tensor in inputs] for inputs in examples]
        )
        openvino.save_model(nncf.quantize(model, data, subset_size=len(examples)), out)
    return out


def openvino_step(file: Path, inputs: Inputs) -> Callable[[], Tensor]:
    """Return one step, compiled for exactly these shapes and for torch's number of threads."""
    core, arrays = _openvino().Core(), [tensor.contiguous().numpy() for tensor in inputs]
    model = core.read_model(file)
    model.reshape({index: list(array.shape) for index, array in enumerate(arrays)})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(arrays)[0])
