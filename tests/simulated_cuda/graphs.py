"""CUDA graphs, with the traps of real ones.

A capture computes nothing, must not wait for the device, and is the only one in the process. A
replay runs no Python, and reads addresses: it sees what was written there since, and not a tensor
that took another's place. Where a real one would read freed memory, this one raises.
"""

import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from simulated_cuda.memory import GARBAGE, allocation_of, tensors_in

_CUDA = torch._C._autograd.DeviceType.CUDA.value
_capture = None
_default_stream = None


class Stream(torch.Stream):
    def __new__(cls, device=None):
        index = torch.cuda._utils._get_device_index(device, optional=True)
        return super().__new__(cls, stream_id=0, device_index=index, device_type=_CUDA)


class Graph:
    replays = 0
    """By all graphs, for tests that must know that there were some."""

    def __init__(self):
        self.launches = []
        self.pool = set()
        self.borrowed = []

    def replay(self):
        if any(allocation() is None for allocation in self.borrowed):
            raise RuntimeError("the graph reads memory that was freed after its capture")
        Graph.replays += 1
        with torch.inference_mode(), torch._C._DisableAutocast():
            for launch in self.launches:
                results = zip(*map(tensors_in, ([launch.results], [launch.work()])), strict=True)
                for kept, new in results:
                    if kept is not new:
                        kept.copy_(new)


@dataclass
class _Capture:
    graph: Graph
    device_index: int
    is_global: bool
    thread: threading.Thread
    before: dict
    """What the memory held that the capture has written to."""


@dataclass
class Launch:
    work: object
    graph: Graph | None = None
    results: object = None

    def made(self, tensor):
        if self.graph:
            self.graph.pool.add(allocation_of(tensor))
        return tensor


@contextmanager
def launch(work, device, tensors, writes):
    """Add a kernel's `work` to the graph, if this thread is capturing on this device."""
    if not _is_capturing() or device.index != _capture.device_index:
        yield Launch(work)
        return
    graph = _capture.graph
    for allocation in {allocation_of(t) for t in tensors if t.is_cuda} - graph.pool:
        graph.borrowed.append(weakref.ref(allocation))
        if writes and allocation not in _capture.before:
            _capture.before[allocation] = allocation.host.clone()
    yield (recorded := Launch(work, graph))
    graph.launches.append(recorded)


def wait_for_device(name):
    capture = _capture
    if capture and (capture.is_global or capture.thread is threading.current_thread()):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {name}")


def check_default_generator(device):
    """In torch 2.11, a capture takes it over, whether or not the graph draws anything."""
    capture = _capture
    if capture and capture.device_index == device.index and not _is_capturing():
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")


def _synchronize(device=None):
    if _capture:  # in any thread, because it waits for the capturing stream too
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _is_capturing():
    capture = _capture
    return capture is not None and capture.thread is threading.current_thread()


@contextmanager
def _capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    global _capture, _default_stream
    _synchronize()
    if stream is None:
        stream = _default_stream = _default_stream or Stream()
    is_global = capture_error_mode == "global"
    capture = _Capture(graph, stream.device_index, is_global, threading.current_thread(), {})
    _capture = capture
    try:
        yield
    finally:
        _capture = None
        # The kernels ran, for the shapes of their results, and must seem not to have.
        for allocation, content in capture.before.items():
            allocation.host.copy_(content)
        for allocation in graph.pool:
            allocation.host.fill_(GARBAGE)


def install():
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = _capturing
    torch.cuda.Stream = Stream
    torch.cuda.is_current_stream_capturing = _is_capturing
    torch.cuda.synchronize = torch.accelerator.synchronize = _synchronize
