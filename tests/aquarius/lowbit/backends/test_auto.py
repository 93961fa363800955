"""What "auto" takes: the fastest backend that fits, and never `int8`."""

import pytest
import torch
from support import TINY_UNET
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius.lowbit import backends
from discreta.aquarius.lowbit.backends import BACKENDS, choose, native
from discreta.aquarius.storage import any_model

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LARGE = [torch.Size([1000, 1000])] * 100
TINY = [torch.Size([10, 100])] * 100
needs_kernel = pytest.mark.skipif(
    backends.for_low_memory(CPU) != "native", reason="the kernel has no vector path here"
)


def break_kernels(monkeypatch, *names):
    def fail(*_):
        raise OSError("Python.h: No such file")

    for name in names:
        monkeypatch.setattr(BACKENDS[name].module, "build", fail)


@needs_kernel
@pytest.mark.parametrize(
    ("layers", "memory", "broken", "name", "remark"),
    [
        (LARGE, 2e9, [], "native", None),
        (TINY, 2e9, [], "dense", "layers this small"),
        ([torch.Size([64, 128, 3, 3])], 2e9, [], "native", None),
        ([torch.Size([64, 1152])], 2e9, [], "dense", "layers this small"),
        (TINY, 1e6, [], "native", "over a third of the memory"),
        (LARGE, 2e9, ["native"], "dense", "not native: its kernel fails here (Python.h"),
        (LARGE, 1e9, ["native"], "unpack", "0.4 GB are over a third"),
        (LARGE, 1e9, ["native", "unpack"], "dense", "not unpack: "),
    ],
)
def test_on_a_cpu_it_goes_by_the_layers_the_memory_and_the_kernels_that_work(
    monkeypatch, layers, memory, broken, name, remark
):
    monkeypatch.setattr(backends, "total_memory", lambda _: memory)
    break_kernels(monkeypatch, *broken)
    choice = choose("auto", "ternary", CPU, torch.float32, layers=layers)
    assert choice.name == name
    assert remark in choice.remark if remark else choice.remark is None


@needs_kernel
def test_amx_that_torch_alone_can_use_makes_bfloat16_dense(monkeypatch):
    paths = [path for path in native.library.available_paths() if path != "amx"]
    monkeypatch.setattr(native.library, "available_paths", lambda: paths)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True)
    assert choose("auto", "ternary", CPU, torch.bfloat16, layers=LARGE).name == "dense"
    assert choose("auto", "ternary", CPU, torch.float32, layers=LARGE).name == "native"


def test_a_gpu_takes_dense_if_that_fits_and_else_tries_unpack(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(backends, "total_memory", lambda _: 1e9)
    choice = choose("auto", "ternary", CUDA, torch.float16, layers=LARGE)
    assert (choice.name, choice.remark) == ("dense", None)
    choice = choose("auto", "ternary", CUDA, torch.float16, layers=2 * LARGE)
    assert choice.name == "dense"
    assert choice.remark.startswith("not unpack: ")


def test_a_container_s_limit_counts_as_the_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "_CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    break_kernels(monkeypatch, "native")
    for text, name in {"max\n": "dense", "1000000000\n": "unpack"}.items():
        limit.write_text(text)
        assert choose("auto", "ternary", CPU, torch.float32, layers=LARGE).name == name


def test_a_backend_that_is_asked_for_and_fails_names_what_to_install(monkeypatch):
    break_kernels(monkeypatch, "native", "unpack")
    with pytest.raises(DiscretaError, match=r"Python's headers.*use 'dense'"):
        choose("unpack", "ternary", CPU, None)


@pytest.mark.parametrize("broken", [[], ["native"]], ids=str)
def test_a_loud_neighbour_in_the_batch_changes_no_bit_of_an_output(monkeypatch, broken):
    def network():
        return nn.Sequential(nn.Conv2d(128, 256, 3), nn.Flatten(), nn.Linear(1024, 512))

    break_kernels(monkeypatch, *broken)
    aquarius.save_packed(aquarius.make_lowbit(network()), "model")
    model, x = aquarius.load_packed("model", into=network()), torch.randn(2, 128, 4, 4)
    assert torch.equal(model(x)[0], model(torch.stack([x[0], 100 * x[1]]))[0])


def test_a_unet_too_small_for_native_loads_in_float32_on_a_cpu_with_bf16(monkeypatch):
    for module in (backends, any_model):
        monkeypatch.setattr(module, "fastest_dtype", lambda _: torch.bfloat16)
    sizes = TINY_UNET | {"block_out_channels": (32,)}
    aquarius.save_packed(aquarius.build_unet(**sizes), "unet")
    types = [aquarius.load_packed("unet", name).dtype for name in ("auto", "dense")]
    assert types == [torch.float32, torch.bfloat16]
