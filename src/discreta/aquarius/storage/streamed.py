"""Text encoders that are too large to hold beside the denoiser, and so stay on disk.

Each layer reads its weights when it is called, and drops them after. The system's file cache keeps
them between prompts if it has room, and a layer that is not called is never read.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from discreta.aquarius.storage import packed_model
from discreta.aquarius.storage.weight_files import Weights
from discreta.devices import fastest_dtype
from discreta.errors import DiscretaError, first_few
from discreta.files import PathLike, copy_file, read_json

MOST_HELD = 250_000_000  # weights, which are 1 GB in float32


def needs_our_loader(weights: Weights) -> bool:
    """Whether transformers would hold too much of this encoder, misread it, or keep 16 bits."""
    config = read_json(weights.files[0].parent / "config.json")
    if "quant_method" in (config.get("quantization_config") or {}):
        return False  # only that method's own library reads it
    outlines = [weights.outline(key) for key in weights]
    is_narrow = any(outline.element_size() < 4 for outline in outlines)
    return weights.is_mlx or is_narrow or sum(map(Tensor.numel, outlines)) > MOST_HELD


def load_encoder(stock: Any, weights: Weights, dtype: torch.dtype, pipeline_class: type) -> Any:
    """Return a model of transformers that computes in `dtype`, and holds its weights if few."""
    folder = weights.files[0].parent
    config = stock.config_class.from_pretrained(folder)
    vars(config).pop("quantization_config", None)  # MLX's, which `weights` undoes
    outlines = {key: weights.outline(key) for key in weights}
    is_large = sum(map(Tensor.numel, outlines.values())) > MOST_HELD
    blanks = {
        key: torch.full((1, 1), torch.nan, dtype=_type_of(key, stock, dtype)).expand(outline.shape)
        for key, outline in outlines.items()
        if is_large and outline.ndim == 2 and outline.is_floating_point()
    }
    # transformers renames and ties the tensors, and each blank is known again by its address.
    state = {key: blanks[key] if key in blanks else weights[key] for key in weights}
    model, report = stock.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise DiscretaError(f"{folder}: it lacks the weights {first_few(missing, 3)}")
    if is_large:
        _stream(model, weights, {blank.data_ptr(): key for key, blank in blanks.items()})
        _stop_early(model, pipeline_class)
    return model


def _type_of(key: str, stock: Any, dtype: torch.dtype) -> torch.dtype:
    """transformers keeps the layers that overflow in 16 bits, such as T5's `wo`, in float32."""
    wide = [*(stock._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        wide += stock._keep_in_fp32_modules or ()
    return torch.float32 if any(fnmatchcase(key, f"*{name}*") for name in wide) else dtype


@cache
def loader_named(name: str) -> type:
    """Return what a pipeline's index names in place of this class of transformers."""
    stock = getattr(transformers, name, None)
    if not (isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)):
        raise DiscretaError(f"{name!r} is no model class of transformers")

    def from_pretrained(path: PathLike, dtype: torch.dtype | None = None, **options: Any) -> Any:
        device = packed_model.asked_device(**options)
        folder = Path(path)
        if (weights := Weights.find(folder)) is None:
            raise DiscretaError(f"{folder}: there are no weights in it")
        kind = getattr(diffusers, read_json(folder.parent / "model_index.json")["_class_name"])
        return load_encoder(stock, weights, dtype or torch.float32, kind).to(device)

    return type(name, (stock,), {"from_pretrained": staticmethod(from_pretrained)})


class _Streamed(nn.Module):
    """Its `weight` is a blank of one number, which has the true one's shape, type and device."""

    weight: Tensor
    source: tuple[Weights, str]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        shape = self.weight.shape
        self.weight = nn.Parameter(self.weight[:1, :1].clone(), False)
        super()._apply(fn, recurse)
        self.weight = nn.Parameter(self.weight.expand(shape), False)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weights, key = self.source
        destination[f"{prefix}weight"] = weights[key]


class _StreamedLinear(_Streamed, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weights, key = self.source
        crawls = x.device.type == "cpu" and x.dtype != fastest_dtype(x.device)
        dtype = torch.float32 if crawls else x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), weights[key].to(x.device).to(dtype), bias).to(x.dtype)


class _StreamedEmbedding(_Streamed, nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        weights, key = self.source
        rows, places = ids.unique(return_inverse=True)
        return weights.rows(key, rows.cpu()).to(self.weight)[places]


def _stream(model: nn.Module, weights: Weights, keys: dict[int, str]) -> None:
    """Make each layer that holds a blank read its weight, or else give it that weight to keep."""
    for path, module in model.named_modules():
        stock: type = type(module)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None or not tensor.numel():
                continue
            key = keys.get(tensor.data_ptr())
            if key and name == "weight" and (streamed := _streamed_class(stock)):
                module.__class__ = streamed
                vars(module)["source"] = weights, key
            elif key:
                tensor.data = weights[key].to(tensor.dtype, copy=True)
            elif tensor[(0,) * tensor.ndim].isnan():  # transformers has made it of blanks
                raise DiscretaError(
                    f"{path} of this {type(model).__name__} cannot be read from disk layer by "
                    "layer; load the encoder with transformers, and pass it to from_pretrained"
                )
    # A pipeline that is saved again then names our loader, and holds these very files.
    vars(model)["__module__"] = packed_model.__name__
    vars(model)["save_pretrained"] = partial(_copy, weights)


@cache
def _streamed_class(stock: type) -> type | None:
    if stock is nn.Linear or stock is nn.Embedding:
        return _StreamedLinear if stock is nn.Linear else _StreamedEmbedding
    # Gemma's embedding, say, scales what torch's returns.
    is_wrapper = issubclass(stock, nn.Embedding) and "Scaled" in stock.__name__
    return type(stock.__name__, (stock, _StreamedEmbedding), {}) if is_wrapper else None


def _copy(weights: Weights, save_directory: PathLike) -> None:
    config = weights.files[0].with_name("config.json")
    for file, name in (weights.plain_names() | {config: config.name}).items():
        copy_file(file, Path(save_directory, name))


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class _FirstStates:
    """An encoder's hidden states. To ask for a later one runs the whole encoder."""

    first: Sequence[Tensor]
    whole: Callable[[], Any]

    def __getitem__(self, index: Any) -> Any:
        is_known = isinstance(index, int) and 0 <= index < len(self.first)
        return (self.first if is_known else self.whole().hidden_states)[index]


def _stop_early(model: Any, pipeline_class: type) -> None:
    """End a call for hidden states after the last layer that the pipeline says it reads."""
    used = inspect.signature(pipeline_class.__call__).parameters.get("text_encoder_out_layers")
    layers = getattr(model.get_decoder(), "layers", ())
    if used is None or max(used.default) >= len(layers):
        return
    whole = model.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("output_hidden_states"):
            return whole(*args, **kwargs)
        states: list[Tensor] = []

        def collect(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            states.append(inputs[0])
            if len(states) > max(used.default):
                raise _Enough

        with ExitStack() as hooks, suppress(_Enough):
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(collect))
            whole(*args, **kwargs)
        later = cache(partial(whole, *args, **kwargs))
        return BaseModelOutput(hidden_states=_FirstStates(states, later))

    model.forward = forward
