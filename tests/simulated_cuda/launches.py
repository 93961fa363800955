"""Triton's kernels, run by its interpreter on the device's tensors."""

import hashlib
import os
import threading
from functools import cache, partial

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter, jit

from simulated_cuda import graphs
from simulated_cuda.memory import mapped, on_host, placement, tensors_in

_MOST_OUTCOMES = 1000
_outcomes = {}
_interpret = interpreter.GridExecutor.__call__
_cast = interpreter.InterpreterBuilder.cast_impl
_one_at_a_time = threading.Lock()  # the interpreter keeps its state in globals


def _launch(executor, *arguments, **options):
    tensors = tensors_in((*arguments, *options.values()))
    device = torch.device("cuda", torch.cuda.current_device())
    if strays := {str(tensor.device) for tensor in tensors if tensor.device != device}:
        raise ValueError(f"a pointer to {strays} cannot be accessed from Triton on {device}")
    arguments, options = mapped(on_host, (arguments, options))
    work = partial(_run, executor, arguments, options)
    with graphs.launch(work, device, tensors, writes=True):
        work()


def _run(executor, arguments, options):
    """The interpreter is slow, and each step expands the same weights, so outcomes are kept."""
    storages = [t.untyped_storage() for t in tensors_in((*arguments, *options.values()))]
    key = executor.fn, executor.grid, repr(mapped(_described, (arguments, options)))
    with _one_at_a_time, torch.inference_mode():
        if key not in _outcomes:
            _interpret(executor, *arguments, **options)
            _outcomes[key] = [storage.clone() for storage in storages]
        for storage, outcome in zip(storages, _outcomes[key], strict=True):
            storage.copy_(outcome)
        if len(_outcomes) > _MOST_OUTCOMES:
            del _outcomes[next(iter(_outcomes))]


def _described(tensor):
    content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return tensor.dtype, placement(tensor), hashlib.sha256(content.numpy()).digest()


def _rounding_cast(builder, source, target):
    """A GPU rounds to the nearest bfloat16, where the interpreter cuts the digits off."""
    if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
        return _cast(builder, source, target)
    bits = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)


def _call_inside_kernel(function, *arguments, **options):
    return _interpreted(function.fn)(*arguments, **options)


@cache
def _interpreted(function):
    """The interpreter would patch the whole language again at each call, which takes long."""
    interpreter._patch_lang(function)
    return interpreter.InterpretedFunction(function).rewrite()


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    jit.JITFunction.__call__ = _call_inside_kernel  # Triton's own, which were made before that
    interpreter.InterpretedFunction.__call__ = _call_inside_kernel
    interpreter.GridExecutor.__call__ = _launch
    # It would work out whether each sum overflows, and then ignore the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    interpreter.InterpreterBuilder.cast_impl = _rounding_cast
