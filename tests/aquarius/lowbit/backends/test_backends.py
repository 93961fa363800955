import copy
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICES, relative_error
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit.backends import BACKENDS, choose, unpack

LAYERS = {
    "whole groups": lambda: nn.Linear(256, 48),
    "groups cross rows, no bias": lambda: nn.Linear(96, 7, bias=False),
    "short last group": lambda: nn.Linear(32, 5),
    "no kernel group fits": lambda: nn.Linear(50, 3),
    "3x3, 576 wide": lambda: nn.Conv2d(64, 24, 3, padding=1),
    "stride": lambda: nn.Conv2d(32, 17, 3, stride=2, padding=1, bias=False),
    "1x1": lambda: nn.Conv2d(64, 32, 1),
    "odd kernel": lambda: nn.Conv2d(32, 8, (3, 2), stride=(1, 2), padding=(2, 0), dilation=2),
    "few channels": lambda: nn.Conv2d(3, 5, 3),
}


def odd_inputs(layer):
    if isinstance(layer, nn.Linear):
        width = layer.in_features
        return [
            torch.randn(1, width),
            torch.randn(2, width, 9).mT,
            torch.randn(3, 2 * width)[:, ::2],
        ]
    x = torch.randn(2, layer.in_channels, 9, 14)
    return [x, x.contiguous(memory_format=torch.channels_last), x[:1, :, :, ::2], x.abs() + 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", list(BACKENDS))
@pytest.mark.parametrize("shape", list(LAYERS))
@pytest.mark.parametrize(
    ("mode", "group_size"), [("ternary", 128), ("binary", 64), ("ternary", 20)]
)
def test_a_backend_s_layer_matches_torch_s_own(backend, shape, mode, group_size, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if obstacle := BACKENDS[backend].module.obstacle(torch.device(device), dtype):
        pytest.skip(obstacle)
    layer = LAYERS[shape]().requires_grad_(False)
    layer.weight.view(-1)[:group_size] = 0
    weight = aquarius.quantize(layer.weight.to(device), mode, group_size)
    ours = BACKENDS[backend].module.build(copy.deepcopy(layer).to(device, dtype), weight, dtype)
    layer.weight.copy_(weight.dequantize())
    tolerance = (
        0.03 if backend in ("int8", "native", "w2a8") else 0.015 if device == "cuda" else 1e-5
    )
    for x in odd_inputs(layer):
        found = ours(x.to(device, dtype))
        assert found.shape == layer(x).shape
        assert relative_error(found, layer(x)) < tolerance
    assert ours(0 * x.to(device, dtype)).isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", list(LAYERS))
def test_unpack_expands_to_exactly_the_dense_weight(shape, dtype, device):
    layer = LAYERS[shape]().to(device)
    weight = aquarius.quantize(layer.weight)
    found = BACKENDS["unpack"].module.build(layer, weight, dtype).expand(dtype)
    assert torch.equal(found, weight.dequantize(dtype))


def test_a_backend_that_cannot_run_says_why_and_names_one_that_can():
    with pytest.raises(DiscretaError, match=r"int8 backend cannot run on mps: .*x86.*use 'dense'"):
        choose("int8", "ternary", torch.device("mps"), None)
    with pytest.raises(DiscretaError, match="not low-bit; use 'dense'"):
        choose("int4", "float", torch.device("cpu"), None)


def test_int8_goes_by_what_its_kernels_do_and_not_by_what_the_cpu_has():
    code = """if True:
        import torch
        from discreta.aquarius import quantize
        from discreta.aquarius.lowbit import backends
        torch.cpu._is_vnni_supported = lambda: True
        layer = torch.nn.Linear(256, 64, bias=False)
        weight, x = quantize(layer.weight.abs(), "binary"), 1 + torch.rand(32, 256) / 10
        found = backends.BACKENDS["int8"].module.build(layer, weight, torch.float32)(x)
        print(float((found / (x @ weight.dequantize().T) - 1).abs().max()))
    """
    if obstacle := BACKENDS["int8"].module.obstacle(torch.device("cpu"), torch.float32):
        pytest.skip(obstacle)
    capped = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=capped)) < 0.02


@pytest.mark.cuda
def test_cuda_takes_dense_and_its_int4_needs_bfloat16():
    assert choose("auto", "ternary", torch.device("cuda"), None).name == "dense"
    with pytest.raises(DiscretaError, match="use 'dense'"):
        choose("int4", "ternary", torch.device("cuda"), torch.float32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel itself is tested")
@pytest.mark.parametrize("shape", list(LAYERS))
@pytest.mark.parametrize("group_size", [128, 20])
def test_the_cuda_expansion_is_exact_in_triton_s_interpreter(shape, group_size, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    source = Path(unpack.__file__).with_name("unpack_cuda.py")
    specification = importlib.util.spec_from_file_location("interpreted", source)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    layer = LAYERS[shape]()
    weight = aquarius.quantize(layer.weight, group_size=group_size)
    found = module.CudaUnpackLayer(layer, weight).expand(torch.float32)
    assert torch.equal(found, weight.dequantize())
    assert found.movedim(1, -1).is_contiguous()
