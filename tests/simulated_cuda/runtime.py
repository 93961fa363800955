"""Answers to what torch would ask the driver: there are two GPUs like an A100."""

import ctypes
import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from simulated_cuda.memory import Allocation

_COUNT = 2
_GPU = SimpleNamespace(
    name="Simulated GPU",
    major=8,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=108,
    L2_cache_size=40 * 2**20,
)
_INTERNALS = (
    "torch._C:_construct_CUDA_Tensor_From_Storage_And_Metadata",
    "torch._C:_construct_storage_from_data_pointer",
    "torch._C:_ensureCUDADeviceGuardSet",
    "torch.cuda:_cached_device_count",
    "torch.library:get_kernel",
    "triton.runtime.interpreter:GridExecutor",
    "triton.runtime.interpreter:InterpretedFunction.rewrite",
    "triton.runtime.interpreter:InterpreterBuilder.cast_impl",
    "triton.runtime.interpreter:InterpreterOptions.sanitize_overflow",
    "triton.runtime.interpreter:_patch_lang",
)
_GET_HOOKS = "_ZN2at6detail12getCUDAHooksEv"
_HOOKS_HEADER = Path(torch.__file__).parent / "include/ATen/detail/AcceleratorHooksInterface.h"
_FIRST_HOOKS = ["AcceleratorHooksInterface", "isBuilt", "isAvailable", "hasPrimaryContext"]


def obstacle():
    if sys.platform != "linux" or not torch.version.cuda or not importlib.util.find_spec("triton"):
        return "it needs a CUDA build of torch for Linux, with Triton"
    if torch._C._cuda_getDeviceCount():
        return "torch sees a real GPU; hide it with CUDA_VISIBLE_DEVICES="
    for name in _INTERNALS:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            return f"with torch {torch.__version__}, there is no {name.replace(':', '.')}"
    header = _HOOKS_HEADER.read_text() if _HOOKS_HEADER.exists() else ""
    methods = re.findall(r"^\s*virtual\s[^(]*?(\w+)\(", header, re.MULTILINE)
    if methods[:4] != _FIRST_HOOKS or not hasattr(ctypes.CDLL(torch._C.__file__), _GET_HOOKS):
        return f"torch {torch.__version__} lays out its CUDA hooks in another way"
    return None


def _claim_a_context():
    """`backward` asks a C++ method whether the driver has a context. Let `isBuilt` answer.

    The object gets a copy of its table of methods, in which the destructor takes two slots.
    """
    pointer, before = ctypes.c_void_p, 2  # the table's offset and type stand before its methods
    get_hooks = getattr(ctypes.CDLL(torch._C.__file__), _GET_HOOKS)
    get_hooks.restype = pointer
    own = pointer.from_address(get_hooks())
    offset, slots = before * ctypes.sizeof(pointer), pointer * 128
    table = slots.from_buffer_copy(slots.from_address(own.value - offset))
    slot = {name: before + 1 + index for index, name in enumerate(_FIRST_HOOKS)}
    table[slot["hasPrimaryContext"]] = table[slot["isBuilt"]]
    own.value = ctypes.addressof(table) + offset
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # torch reads it until the process ends


def _exchange_device(index):
    if index < 0:
        return -1
    previous = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return previous


def _reset_peak(device=None):
    Allocation.peak = Allocation.total


def install():
    if reason := obstacle():
        raise RuntimeError(f"there can be no simulated device: {reason}")
    torch._C._ensureCUDADeviceGuardSet()  # a guard that remembers the current device, and no more
    _claim_a_context()
    torch._C._cuda_getDevice = torch.accelerator.current_device_index
    torch._C._cuda_setDevice = torch.accelerator.set_device_index
    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,  # the kernels know whether the parent used the device
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _cached_device_count=_COUNT,
        is_available=lambda: True,
        get_device_properties=lambda device=None: _GPU,
        mem_get_info=lambda device=None: (_GPU.total_memory - Allocation.total, _GPU.total_memory),
        empty_cache=lambda: None,
        memory_allocated=lambda device=None: Allocation.total,
        max_memory_allocated=lambda device=None: Allocation.peak,
        reset_peak_memory_stats=_reset_peak,
    )
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    # Their choice of a kernel asks the driver. torch's plain kernels take their place.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
