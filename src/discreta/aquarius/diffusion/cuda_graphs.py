"""Replaying a denoiser's step as a CUDA graph, which saves launching its kernels one by one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from discreta.aquarius.diffusion.denoiser import Denoiser, StepInputs
from discreta.aquarius.diffusion.samplers import Denoise

_ONE_CAPTURE = threading.Lock()  # torch allows one at a time in a process


class GraphKeeper:
    """Keeps the last capture, which serves any prompts, seeds and step counts of its shapes."""

    def __init__(self) -> None:
        self._idle: list[_Capture | None] = [None]

    @contextmanager
    def lend(self, denoiser: Denoiser, sample: Tensor) -> Iterator[Denoise]:
        """Yield `denoiser` as a graph; as it is if another call has the graph, or it has hooks."""
        if _has_users_hooks(denoiser.network) or not (taken := self._take()):
            yield denoiser
            return
        capture = taken.pop()
        try:
            inputs = denoiser.inputs(sample, 0)
            if capture is None or capture.key != _key(denoiser, inputs):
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
        with _ONE_CAPTURE, torch.cuda.device(sample.device):
            denoiser.run(held)  # compiles kernels and picks algorithms, which a capture cannot
            # torch's default stream for captures stays on the device that first captured.
            stream = torch.cuda.Stream(sample.device)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = denoiser.run(held)
        return cls(_key(denoiser, inputs), graph, held, output)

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


def _key(denoiser: Denoiser, inputs: StepInputs) -> object:
    layers = list(denoiser.network.children())  # a moved, cast or replaced network has new ones
    shapes = inputs.sample.shape, [None if part is None else part.shape for part in inputs.text]
    # Tensors that were made in inference mode cannot be written to outside it.
    return layers, shapes, torch.is_inference_mode_enabled()


def _has_users_hooks(network: nn.Module) -> bool:
    """A replay would not call them. Discreta's own only launch kernels, which a capture holds."""
    return any(
        not str(getattr(hook, "__module__", "")).startswith("discreta.")
        for module in network.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
