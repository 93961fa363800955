"""The UNet as a sampler calls it: with the work that no step changes done once an image."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def forward(self, *_: object) -> Tensor:
        return self.value


@dataclass
class _Inputs:
    """All that one step reads. A CUDA graph keeps its own, and new values are copied in."""

    sample: Tensor
    time_shifts: Tensor
    context: Tensor
    mask: Tensor | None
    keys_and_values: dict[str, Tensor]


class Denoiser:
    """Call `prepare` for each batch of prompts, then the denoiser itself for each step.

    With `use_graph`, the step is captured as a CUDA graph. The last capture is kept, and serves
    any prompts, seeds and step counts of the same shapes.
    """

    def __init__(self, unet: Any, use_graph: bool) -> None:
        self.unet, self.use_graph = unet, use_graph
        modules = dict(unet.named_modules())
        self._text = {n: m for n, m in modules.items() if n.endswith(("attn2.to_k", "attn2.to_v"))}
        self._time = {n: m for n, m in modules.items() if n.endswith("time_emb_proj")}
        self._graph: tuple[object, torch.cuda.CUDAGraph, _Inputs, Tensor] | None = None

    def prepare(
        self, sample: Tensor, timesteps: Sequence[int], context: Tensor, mask: Tensor | None
    ) -> None:
        """Compute the text's keys and values, and each block's time shift at every timestep."""
        unet, dtype = self.unet, self.unet.dtype
        context = context.to(dtype)
        times = torch.tensor(timesteps, device=sample.device)
        embedding = F.silu(unet.time_embedding(unet.time_proj(times).to(dtype)))
        shifts = [layer(embedding) for layer in self._time.values()]
        self._widths, self._shifts = [shift.shape[1] for shift in shifts], torch.cat(shifts, 1)
        self._inputs = _Inputs(
            sample.to(dtype, copy=True),
            self._shifts[:1].clone(),
            context.clone(),
            None if mask is None else mask.clone(),
            {name: layer(context) for name, layer in self._text.items()},
        )
        if self.use_graph:
            self._inputs = self._load_into_graph(self._inputs)

    def __call__(self, sample: Tensor, step: int) -> Tensor:
        self._inputs.sample.copy_(sample)
        self._inputs.time_shifts.copy_(self._shifts[step])
        if self._graph is None:
            return self._run(self._inputs).float()
        _, graph, _, output = self._graph
        graph.replay()
        return output.to(torch.float32, copy=True)

    def _run(self, inputs: _Inputs) -> Tensor:
        shifts = dict(zip(self._time, inputs.time_shifts.split(self._widths, 1), strict=True))
        unused = inputs.time_shifts[0, :1]  # stands for the timestep and its embedding
        constants = {**inputs.keys_and_values, **shifts, "time_proj": unused}
        with _replaced(self.unet, {**constants, "time_embedding": unused}):
            arguments = (inputs.sample, unused, inputs.context)
            return self.unet(*arguments, encoder_attention_mask=inputs.mask).sample

    def _load_into_graph(self, inputs: _Inputs) -> _Inputs:
        shapes = (inputs.sample.shape, inputs.context.shape, inputs.mask is None)
        if self._graph is None or self._graph[0] != shapes:
            self._graph = None  # frees the old capture's memory first
            self._graph = (shapes, *self._capture(inputs))
        held = self._graph[2]
        if held.mask is not None and inputs.mask is not None:
            held.mask.copy_(inputs.mask)
        held.context.copy_(inputs.context)
        for name, value in inputs.keys_and_values.items():
            held.keys_and_values[name].copy_(value)
        return held

    def _capture(self, inputs: _Inputs) -> tuple[torch.cuda.CUDAGraph, _Inputs, Tensor]:
        with torch.cuda.device(inputs.sample.device):
            self._run(inputs)  # compiles kernels and picks algorithms, which a capture cannot
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                output = self._run(inputs)
        return graph, inputs, output


@contextmanager
def _replaced(model: nn.Module, outputs: Mapping[str, Tensor]) -> Iterator[None]:
    """Make the named submodules return the given outputs, for the time being."""
    originals = {name: model.get_submodule(name) for name in outputs}
    try:
        for name, output in outputs.items():
            model.set_submodule(name, _Constant(output))
        yield
    finally:
        for name, module in originals.items():
            model.set_submodule(name, module)
