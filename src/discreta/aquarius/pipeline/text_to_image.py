"""The pipeline, which keeps the habits of diffusers' own."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor, nn

from discreta.aquarius.config import MAX_SIDE, PipelineConfig
from discreta.aquarius.diffusion.cuda_graphs import CAPTURE_LOCK, GraphKeeper
from discreta.aquarius.diffusion.guidance import (
    EVERY_TIMESTEP,
    Guidance,
    checked_interval,
    guided_network,
)
from discreta.aquarius.diffusion.samplers import DISTILLED, find_sampler
from discreta.aquarius.encoders.codec import Codec, VaeCodec, load_codec, to_images
from discreta.aquarius.encoders.safety import SafetyChecker
from discreta.aquarius.encoders.text import TextEncoder, load_text
from discreta.aquarius.networks.adapter import Ends, Network
from discreta.aquarius.networks.families import adapter_of
from discreta.aquarius.pipeline.img2img import as_pictures, resized, steps_to_skip
from discreta.aquarius.pipeline.prompts import EncodedPrompts, Text, encode_prompts, gather_prompts
from discreta.aquarius.pipeline.rehearsal import rehearse
from discreta.aquarius.pipeline.stepping import (
    Generators,
    SchedulerSteps,
    SolverSteps,
    alone_with,
    check_scheduler,
    describing_scheduler,
)
from discreta.aquarius.storage.diffusers_index import write_pipeline
from discreta.aquarius.storage.frozen_encoders import FrozenEncoders
from discreta.aquarius.storage.hub import model_here_or_on_hub
from discreta.aquarius.storage.lora import Lora
from discreta.aquarius.storage.model_file import ModelFile
from discreta.aquarius.storage.packed_classes import PackedModel, as_model_file
from discreta.aquarius.storage.publishing import Publishes
from discreta.console import progress, warn
from discreta.devices import resolve_device
from discreta.errors import DiscretaError
from discreta.files import PathLike

StepCallback = Callable[[Any, int, int, dict[str, Tensor]], dict[str, Tensor] | None]


class AquariusPipeline(Publishes, DiffusionPipeline):
    """Get one from `from_pretrained`, and call it as any diffusers text-to-image pipeline.

    Several threads may call one pipeline at the same time.
    """

    def __init__(
        self, unet: Network, text_encoder: TextEncoder, codec: Codec, encoders: FrozenEncoders
    ) -> None:
        super().__init__()
        self.register_to_config(**encoders.settings.model_dump(mode="json"))
        adapter = adapter_of(unet)
        adapter.check_fit(unet, Ends(codec.channels, text_encoder.width, True))
        self.unet = unet
        self.text_encoder = text_encoder
        self.codec = codec
        self.encoders = encoders
        checker = encoders.sources.get("safety_checker")
        self.safety_checker = SafetyChecker(checker) if checker else None
        self.cuda_graphs = isinstance(unet, PackedModel) and adapter.can_be_captured
        self._accelerate_decoder()
        self._graphs = {1: GraphKeeper(), 2: GraphKeeper()}
        self._own_scheduler = describing_scheduler(encoders.settings.diffusion.process)
        self._assigned_scheduler: SchedulerMixin | None = None
        self._progress_bar_config: dict[str, Any] = {}

    @classmethod
    def from_pretrained(
        cls,
        path: PathLike,
        backend: str = "auto",
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype | None = None,
        torch_dtype: torch.dtype | None = None,
        text_encoder: str | None = None,
        vae: str | None = None,
        scheduler: SchedulerMixin | None = None,
        revision: str | None = None,
        network: nn.Module | None = None,
    ) -> Self:
        """Open a run's folder, its `model/` folder or a file from `pack`, here or on the hub.

        `text_encoder` and `vae` name other copies of the encoders that the model was trained with.
        A run of your own denoiser needs a module like it as `network`, which is left as it is.
        """
        target = resolve_device(device)
        location = model_here_or_on_hub(path, with_encoders=True, revision=revision)
        file = ModelFile.read(location)
        encoders = FrozenEncoders.find(file, location, text_encoder=text_encoder, vae=vae)
        if network is None and not file.blueprint.family.model_class:
            raise DiscretaError(
                f"{path} holds the weights of a network of your own, and a file names no code; in "
                "Python, open it with AquariusPipeline.from_pretrained(path, network=module)"
            )
        unet = PackedModel.build(file, backend, target, dtype or torch_dtype, network)
        text = load_text(encoders.sources.get("text_encoder"), encoders.settings.text, target)
        codec = load_codec(encoders.sources.get("vae"), encoders.settings.latents, target)
        pipeline = cls(unet, text, codec, encoders)
        pipeline.scheduler = scheduler
        return pipeline

    def _write_files(self, folder: Path) -> list[Path]:
        if isinstance(self.codec, VaeCodec):
            self.codec.check_unchanged()
        if self._assigned_scheduler is not None:
            warn("a model stores no scheduler of diffusers; assign it again after loading")
        return write_pipeline(self.encoders, as_model_file(self.unet), folder)

    @property
    def settings(self) -> PipelineConfig:
        return self.encoders.settings

    @property
    def scheduler(self) -> SchedulerMixin:
        """Assign one of diffusers' schedulers to sample with it, and None for our solvers again.

        Until then it only describes the model, for `SomeScheduler.from_config`.
        """
        return self._own_scheduler if self._assigned_scheduler is None else self._assigned_scheduler

    @scheduler.setter
    def scheduler(self, scheduler: SchedulerMixin | None) -> None:
        if scheduler is not None:
            check_scheduler(self.settings.diffusion.process, scheduler)
        self._assigned_scheduler = None if scheduler is self._own_scheduler else scheduler

    @property
    def device(self) -> torch.device:
        return adapter_of(self.unet).device(self.unet)

    @property
    def dtype(self) -> torch.dtype:
        return adapter_of(self.unet).dtype(self.unet)

    @property
    def vae(self) -> Any:
        """The `AutoencoderKL`, or None for a model in pixels."""
        return self.codec.vae if isinstance(self.codec, VaeCodec) else None

    @property
    def components(self) -> dict[str, Any]:
        return {"unet": self.unet, "text_encoder": self.text_encoder, "codec": self.codec}

    def to(
        self,
        device: str | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Move to a device, compute in another type, or both."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        self._graphs = {passes: GraphKeeper() for passes in self._graphs}
        nn.Module.to(self.unet, resolve_device(device or self.device), dtype)
        self.codec.to(self.device)
        self._accelerate_decoder()
        self.text_encoder.device = self.device
        self.text_encoder.release()
        return self

    def release_text_encoder(self) -> None:
        """Free the text encoder's memory. It loads again if more text arrives."""
        self.text_encoder.release()

    def enable_vae_tiling(self, tile_size: int = 256) -> None:
        """Decode in tiles of this many pixels a side, which bounds the decoder's memory."""
        if isinstance(self.codec, VaeCodec):
            self.codec.use_tiles(tile_size)

    def encode_prompt(
        self, prompt: Text, negative_prompt: Text | None = None, *, warn_of_losses: bool = True
    ) -> EncodedPrompts:
        """Return what the pipeline can be called with in place of the text."""
        return encode_prompts(self.text_encoder, prompt, negative_prompt, warn_of_losses)

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Lora,
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
    ) -> None:
        """Add a LoRA in diffusers' format beside the denoiser's weights, which stay packed."""
        self.unet.load_lora_adapter(
            pretrained_model_name_or_path_or_dict,
            adapter_name=adapter_name,
            weight_name=weight_name,
        )

    def set_adapters(
        self, adapter_names: Text, adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        """Make these LoRAs the active ones, each times its weight."""
        self.unet.set_adapters(adapter_names, adapter_weights)

    def unload_lora_weights(self) -> None:
        self.unet.unload_lora()

    @torch.no_grad()
    def __call__(
        self,
        prompt: Text | EncodedPrompts | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        *,
        solver: str | None = None,
        guidance_scale: float | None = None,
        guidance_interval: Sequence[int] | None = None,
        negative_prompt: Text | None = None,
        prompt_embeds: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        negative_prompt_attention_mask: Tensor | None = None,
        image: Any = None,
        strength: float | None = None,
        num_images_per_prompt: int = 1,
        generator: Generators = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
    ) -> Any:
        """Return images as `.images`: "pil", "np" [B, H, W, 3], "pt" [B, 3, H, W] or "latent".

        Sizes, steps, solver and guidance default to the model's own. `guidance_interval` is the
        lowest and the highest timestep to guide, from 0 to 999. After each step,
        `callback_on_step_end(pipeline, step, timestep, {"latents": x})` may return new latents.

        With `image`, the call redraws that picture: it adds noise, and takes only the last share
        `strength` of the steps.
        """
        if output_type not in ("pil", "np", "pt", "latent") or num_images_per_prompt < 1:
            raise DiscretaError("output_type is pil, np, pt or latent, for one image or more")
        steps = self.settings.sampling.steps if num_inference_steps is None else num_inference_steps
        skipped = steps_to_skip(steps, strength, image is not None)
        prompt = "" if prompt is None and not self.text_encoder.takes_text else prompt
        embedded = (prompt_embeds, prompt_attention_mask)
        negative = (negative_prompt_embeds, negative_prompt_attention_mask)
        prompts = gather_prompts(self.text_encoder, prompt, negative_prompt, embedded, negative)
        clean = None
        if image is not None:
            clean = self._image_latents(image, len(prompts), height, width)
            clean = clean.repeat_interleave(num_images_per_prompt, 0)
            height, width = (side * self.codec.factor for side in clean.shape[2:])
            prompts = (
                prompts
                if len(prompts) > 1
                else prompts[[0] * (len(clean) // num_images_per_prompt)]
            )
        prompts = prompts[[i for i in range(len(prompts)) for _ in range(num_images_per_prompt)]]
        wanted = prompts.wanted.map(lambda part: part.to(self.device))
        unwanted = prompts.unwanted.map(lambda part: part.to(self.device))
        with self._stepping(solver, steps, skipped) as stepping:
            timesteps = stepping.timesteps
            guidance = self._guidance(
                guidance_scale, guidance_interval, timesteps, prompts.has_negative
            )
            noise = self._first_latents(len(prompts), height, width, generator, latents)
            x = stepping.start(noise, clean)
            graphs = self._graphs if self.cuda_graphs and x.is_cuda else None
            bar = progress(None, "sampling", total=len(timesteps), **self._progress_bar_config)

            def after_step(x: Tensor, step: int) -> Tensor:
                bar.update()
                if callback_on_step_end is None:
                    return x
                answer = callback_on_step_end(self, step, timesteps[step], {"latents": x})
                return (answer or {}).get("latents", x)

            guided = guided_network(self.unet, guidance, timesteps, x, (wanted, unwanted), graphs)
            with bar, guided as network:
                x = stepping.run(network, x, after_step, generator)
        images = self._decode(x, output_type)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    @contextmanager
    def _stepping(
        self, solver: str | None, steps: int, skipped: int
    ) -> Iterator[SolverSteps | SchedulerSteps]:
        process = self.settings.diffusion.process
        scheduler = self._assigned_scheduler
        own = self.settings.sampling
        is_as_taught = scheduler is None and steps == own.steps and solver in (None, DISTILLED)
        if own.solver == DISTILLED and not is_as_taught:
            warn(f"this model was distilled for {own.steps} steps of its own solver, and no others")
        if scheduler is None:
            sampler = find_sampler(own.solver if solver is None else solver)
            yield SolverSteps(process, sampler, steps, skipped)
            return
        if solver is not None:
            raise DiscretaError(
                f"a {type(scheduler).__name__} is assigned to this pipeline; for the solver "
                f"'{solver}', first set pipeline.scheduler = None"
            )
        with alone_with(scheduler):
            rehearse(process, scheduler, steps, skipped)
            yield SchedulerSteps(process, scheduler, steps, skipped, self.device)

    def _image_latents(
        self, image: Any, prompts: int, height: int | None, width: int | None
    ) -> Tensor:
        """Return latents for each prompt or image, by default at the first image's size."""
        pictures = as_pictures(image)
        factor = self.codec.factor
        if 1 not in (len(pictures), prompts) and len(pictures) != prompts:
            raise DiscretaError(f"{prompts} prompts, but {len(pictures)} images")
        own = [max(factor, side - side % factor) for side in pictures[0].shape[1:]]
        sides = picture_size(
            self, own[0] if height is None else height, own[1] if width is None else width
        )
        latents = self.codec.encode(resized(pictures, sides).to(self.device))
        return latents.expand(max(prompts, len(pictures)), -1, -1, -1)

    def _accelerate_decoder(self) -> None:
        if self.vae is not None and isinstance(self.unet, PackedModel):
            self.unet.accelerate(self.vae.decoder)

    def _guidance(
        self, scale: float | None, interval: object, timesteps: list[int], has_negative: bool
    ) -> Guidance:
        own = self.settings.sampling
        dropout = self.settings.diffusion.caption_dropout
        is_asked_for = scale is not None or interval is not None or has_negative
        scale = own.guidance_scale if scale is None else scale
        if not 0 <= scale < math.inf:
            raise DiscretaError(f"the guidance scale must be 0 or more, and is {scale}")
        if scale > 1 and not self.text_encoder.takes_text:
            raise DiscretaError("this model is unconditional, so there is nothing to guide it to")
        if scale < 1:
            warn(f"a guidance scale of {scale:g} acts as 1, which is no guidance, as in diffusers")
            scale = 1
        span = own.guidance_interval if interval is None else checked_interval(interval)
        guidance = Guidance(scale, span)
        if scale > 1 and not dropout and not has_negative:
            warn("this model never trained on the empty caption, which guidance compares against")
        if is_asked_for and scale > 1 and max(map(guidance.passes, timesteps)) == 1:
            warn(f"no step is guided: the guidance interval {span} holds none of {timesteps}")
        if scale == 1 and has_negative:
            warn("the negative prompt has no effect without a guidance scale above 1")
        if scale == 1 and interval is not None and span != EVERY_TIMESTEP:
            warn("the guidance interval has no effect without a guidance scale above 1")
        return guidance

    def _first_latents(
        self,
        count: int,
        height: int | None,
        width: int | None,
        generator: Generators,
        given: Tensor | None,
    ) -> Tensor:
        sides = picture_size(self, height, width)
        shape = (count, self.codec.channels, *(side // self.codec.factor for side in sides))
        if given is not None and given.shape != shape:
            raise DiscretaError(f"the latents must have the shape {shape}")
        if isinstance(generator, list) and len(generator) != count:
            raise DiscretaError(f"{count} images, but {len(generator)} generators")
        with CAPTURE_LOCK:
            noise = randn_tensor(shape, generator, self.device) if given is None else given
        return noise.to(self.device, torch.float32, memory_format=torch.channels_last)

    def _decode(self, latents: Tensor, output_type: str) -> Any:
        if output_type == "latent":
            return latents
        decoded = self.codec.decode(latents)
        if not decoded.isfinite().all():
            raise DiscretaError("the image is not finite: the model overflows in this type")
        unit = (decoded / 2 + 0.5).clamp(0, 1)
        if self.safety_checker:
            unit = self.safety_checker(unit)
        if output_type == "np":
            return unit.permute(0, 2, 3, 1).cpu().numpy()
        return unit if output_type == "pt" else to_images(unit)


def picture_size(pipeline: AquariusPipeline, height: int | None, width: int | None) -> list[int]:
    """Return the height and width that were asked for, or else the model's own."""
    settings = pipeline.settings
    factor = pipeline.codec.factor
    sides = [settings.height if height is None else height]
    sides.append(settings.width if width is None else width)
    if any(side % factor or not 0 < side <= MAX_SIDE for side in sides):
        raise DiscretaError(
            f"height and width must be multiples of {factor}, up to {MAX_SIDE}, and are {sides}"
        )
    return sides
