"""Replaying a denoiser's step as a CUDA graph, which saves launching its kernels one by one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from discreta.aquarius.diffusion.denoiser import Denoiser, StepInputs
from discreta.aquarius.diffusion.network_state import NetworkState
from discreta.aquarius.diffusion.samplers import Denoise

CAPTURE_LOCK = threading.RLock()
"""torch allows one capture at a time in a process, and during it, no other thread may draw from
CUDA's global generator. So hold this while drawing noise."""


class GraphKeeper:
    """Keeps the last capture, which serves any prompts, seeds and step counts of its shapes."""

    def __init__(self) -> None:
        self._idle: list[_Capture | None] = [None]

    @contextmanager
    def lend(self, denoiser: Denoiser, sample: Tensor) -> Iterator[Denoise]:
        """Yield `denoiser` as a graph, or as it is if another call has the graph.

        A replay would not call a user's code, and would read weights that autocast has freed.
        """
        is_unfit = denoiser.state.has_users_code or torch.is_autocast_enabled("cuda")
        if is_unfit or not (taken := self._take()):
            yield denoiser
            return
        capture = taken.pop()
        try:
            inputs = denoiser.inputs(sample, 0)
            if capture is None or not capture.serves(denoiser, inputs):
                capture = None  # frees the old capture's memory first
                capture = _Capture.of(denoiser, inputs)
            yield capture.loaded(denoiser, inputs)
        finally:
            self._idle.append(capture)

    def _take(self) -> "list[_Capture | None]":
        try:
            return [self._idle.pop()]  # atomic, so one caller alone gets it
        except IndexError:
            return []


@dataclass(frozen=True)
class _Capture:
    key: object
    state: NetworkState
    graph: torch.cuda.CUDAGraph
    held: StepInputs
    """The graph reads these very tensors, so new values are copied into them."""
    output: Tensor

    @classmethod
    def of(cls, denoiser: Denoiser, inputs: StepInputs) -> Self:
        step = (tensor.clone() for tensor in (inputs.sample, inputs.timestep, inputs.time_row))
        sample, timestep, time_row = step
        outputs = {name: value.clone() for name, value in inputs.text_outputs.items()}
        held = StepInputs(sample, timestep, time_row, inputs.text.map(Tensor.clone), outputs)
        with CAPTURE_LOCK, torch.cuda.device(sample.device):
            denoiser.run(held)  # compiles kernels and picks algorithms, which a capture cannot
            # torch's default stream for captures stays on the device that first captured.
            stream = torch.cuda.Stream(sample.device)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = denoiser.run(held)
        return cls(_key(inputs), denoiser.state, graph, held, output)

    def serves(self, denoiser: Denoiser, inputs: StepInputs) -> bool:
        is_same = self.state.network is denoiser.network and not self.state.has_changed()
        return is_same and self.key == _key(inputs)

    def loaded(self, denoiser: Denoiser, inputs: StepInputs) -> Denoise:
        """Take in a denoiser's text, and return its step."""
        held = self.held
        for own, new in zip(held.text, inputs.text, strict=True):
            if own is not None and new is not None:
                own.copy_(new)
        for name, value in inputs.text_outputs.items():
            held.text_outputs[name].copy_(value)

        def replay(sample: Tensor, step: int) -> Tensor:
            now = denoiser.inputs(sample, step)
            held.sample.copy_(now.sample)
            held.timestep.copy_(now.timestep)
            held.time_row.copy_(now.time_row)
            with torch.cuda.device(sample.device):
                self.graph.replay()
            return self.output.to(torch.float32, copy=True)

        return replay


def _key(inputs: StepInputs) -> object:
    """Return what a capture fixes, apart from the network."""
    tensors = (inputs.sample, inputs.timestep, *inputs.text)
    layouts = [None if part is None else (part.shape, part.dtype) for part in tensors]
    flags = torch.backends.cuda
    attention = flags.flash_sdp_enabled, flags.mem_efficient_sdp_enabled, flags.cudnn_sdp_enabled
    cudnn: Any = torch.backends.cudnn
    return (
        layouts,
        torch.is_inference_mode_enabled(),  # its tensors cannot be written to outside it
        [is_enabled() for is_enabled in attention],
        (flags.matmul.fp32_precision, cudnn.conv.fp32_precision),
        (cudnn.deterministic, torch.are_deterministic_algorithms_enabled()),
    )
