"""What the `discreta aquarius` commands do, and print."""

import importlib.util
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from discreta.aquarius import backends
from discreta.aquarius.config import Config
from discreta.aquarius.conversion import workflow as conversion
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.encoders.sources import offline_if_possible
from discreta.aquarius.evaluation.duration import seconds_a_step
from discreta.aquarius.evaluation.finished import evaluate, own_prompts
from discreta.aquarius.evaluation.report import write_results
from discreta.aquarius.evaluation.scoring import generate_each
from discreta.aquarius.pipeline import AquariusPipeline, EncodedPrompts, picture_size
from discreta.aquarius.run import workflow
from discreta.aquarius.run.distilling import student_config
from discreta.aquarius.serving.records import file_name, recorded_png
from discreta.aquarius.serving.studio import Studio
from discreta.aquarius.storage.model_file import PACKED, find_model_file
from discreta.aquarius.storage.original import import_original
from discreta.aquarius.storage.stored import StoredModel
from discreta.console import duration, is_main_process, note
from discreta.devices import resolve_device
from discreta.errors import DiscretaError
from discreta.files import existing, read_json, replacing, unused_folder, writable_folder
from discreta.training.evaluating import print_results, report_folder
from discreta.training.logs import read_rows
from discreta.training.run_folder import enclosing_run

_LONG_SECONDS = 10


def train(arguments: Namespace) -> None:
    _train(Config.load(arguments.config, arguments.overrides))


def distill(arguments: Namespace) -> None:
    _train(student_config(arguments.run, arguments.out, arguments.steps, arguments.overrides))


def convert(arguments: Namespace) -> None:
    asked = arguments.source, arguments.prompts_file, arguments.config, arguments.overrides
    conversion.convert(Request.check(*asked), arguments.out)
    _print_run(arguments.out)


def _train(config: Config) -> None:
    _print_run(workflow.train(config))


def _print_run(run: Path) -> None:
    if is_main_process():
        metrics = read_json(run / "report" / "metrics.json")
        print(*_summary(metrics), sep="\n")
        step = metrics["step"]
        weights = f"the last checkpoint, of step {step:,}" if step else "rounded, and not trained"
        size = f"packed UNet: {metrics['file_bytes'] / 1e6:.2f} MB"
        print(f"model:   {run / 'model'} ({weights}; {size})")
        print(f"samples: {run / 'report' / 'samples.png'}")
        print(f"report:  {run / 'report' / 'report.html'}")


def sample(arguments: Namespace) -> None:
    writable_folder(arguments.out)
    backend = arguments.backend
    if arguments.low_memory and backend == "auto":
        usual = backends.choose(backend, "ternary", resolve_device(arguments.device), None).name
        backend = backend if usual == "native" else "unpack"
    pipeline = _open(arguments, backend)
    if arguments.low_memory:
        pipeline.enable_vae_tiling()
    if not arguments.prompts and pipeline.text_encoder.width:
        raise DiscretaError("this model draws from text; give a prompt after it")
    texts = [text for text in arguments.prompts or [""] for _ in range(arguments.count)]
    prompts = pipeline.encode_prompt(texts, arguments.negative_prompt)
    pipeline.release_text_encoder()
    asked = {"height": arguments.height, "width": arguments.width, **_sampling_options(arguments)}
    _announce_long_work(pipeline, prompts, arguments)
    images = generate_each(pipeline, prompts, batch_size=arguments.batch_size, **asked)
    asked["negative_prompt"] = arguments.negative_prompt
    for index, (image, prompt) in enumerate(zip(images, texts, strict=True)):
        path = _free_name(arguments.out, index, prompt)
        png = recorded_png(image, pipeline, prompt, **asked | {"seed": arguments.seed + index})
        with replacing(path) as scratch:
            scratch.write_bytes(png)
        print(path, flush=True)


def serve(arguments: Namespace) -> None:
    if not importlib.util.find_spec("gradio"):
        raise DiscretaError("the page needs gradio; in a clone, run: pip install '.[ui]'")
    from discreta.aquarius.serving import server

    with server.listen(arguments.port) as listener:
        studio = offline_if_possible(lambda: Studio(_open(arguments, arguments.backend)))
        name = existing(arguments.run).resolve().name
        server.serve(studio, name, own_prompts(studio.pipeline), listener)


def eval_(arguments: Namespace) -> None:
    report = report_folder(arguments.run, arguments.out, usual=False, pictures=["samples.png"])
    pipeline = AquariusPipeline.from_pretrained(
        arguments.run, arguments.backend, device=arguments.device
    )
    found = evaluate(
        pipeline,
        arguments.data,
        arguments.count,
        arguments.clip_model,
        arguments.feature_model,
        **_sampling_options(arguments),
    )
    run, metrics = enclosing_run(arguments.run), found.metrics
    history = read_rows(run) if run else []
    write_results(report, found.images, found.prompts, history, metrics, found.neighbours)
    print_results(metrics, "\n".join(_summary(metrics)), report, arguments.json)


def pack(arguments: Namespace) -> None:
    out: Path = arguments.out
    writable_folder(out.parent)
    if out.exists():
        try:
            PACKED.peek(out)
        except DiscretaError:
            raise DiscretaError(f"{out} exists and is no packed model; choose another") from None
    stored = StoredModel.open(arguments.run)
    file = stored.packed(arguments.mode)
    stored.parts.write_file(
        file.compacted() if arguments.compact else file, out, arguments.embed_encoders
    )
    step, size = file.training.get("step", 0), out.stat().st_size
    print(f"{out}: {file.mode}, step {step:,}, {size / 1e6:.2f} MB")


def export(arguments: Namespace) -> None:
    out, location = unused_folder(arguments.out), find_model_file(arguments.run)
    try:
        from discreta.aquarius.export import folder
    except ModuleNotFoundError as error:
        raise DiscretaError(f"export needs {error.name}: pip install 'discreta[onnx]'") from error
    keys = ("steps", "solver", "guidance_scale")
    sampling = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    folder.export(location, out, [arguments.height, arguments.width], sampling)
    for file in sorted(out.glob("*.onnx*")):
        print(f"{file}: {file.stat().st_size / 1e6:.2f} MB")
    if (out / "draw.py").exists():
        print(f'draw with: python {out / "draw.py"} "a prompt" picture.png')


def import_(arguments: Namespace) -> None:
    out = unused_folder(arguments.out)
    file = import_original(existing(arguments.file), out, arguments.text_encoder, arguments.vae)
    print(f"{out}: {file.mode}, step {file.training['step']:,}")


def _open(arguments: Namespace, backend: str) -> AquariusPipeline:
    return AquariusPipeline.from_pretrained(
        arguments.run,
        backend,
        device=arguments.device,
        text_encoder=arguments.text_encoder,
        vae=arguments.vae,
    )


def _sampling_options(arguments: Namespace) -> dict[str, Any]:
    return {
        "seed": arguments.seed,
        "num_inference_steps": arguments.steps,
        "solver": arguments.solver,
        "guidance_scale": arguments.guidance_scale,
        "guidance_interval": arguments.guidance_interval,
    }


def _announce_long_work(
    pipeline: AquariusPipeline, prompts: EncodedPrompts, arguments: Namespace
) -> None:
    settings = pipeline.settings
    height, width = picture_size(pipeline, arguments.height, arguments.width)
    seconds = seconds_a_step(
        pipeline, prompts[:1], height * width, guidance_scale=arguments.guidance_scale
    )
    steps = len(prompts) * (arguments.steps or settings.sampling.steps)
    if seconds and seconds * steps > _LONG_SECONDS:
        note(
            f"sampling at {width} x {height} px will take roughly {duration(seconds * steps)}: "
            f"{steps:,} steps of {duration(seconds)}"
        )
        pipeline.set_progress_bar_config(delay=0)


def _free_name(folder: Path, index: int, prompt: str) -> Path:
    """Return a name from the prompt's words that overwrites nothing."""
    names = (folder / file_name(number, prompt) for number in count(index))
    return next(path for path in names if not os.path.lexists(path))


def _summary(metrics: Mapping[str, Any]) -> Iterator[str]:
    if "val_loss" in metrics:
        yield f"validation loss {metrics['val_loss']:.4g} at step {metrics['step']:,}"
    for stage in ("teacher", "rounded", "student"):
        if f"{stage}_bytes" in metrics:
            size, seconds = metrics[f"{stage}_bytes"] / 1e6, metrics[f"{stage}_seconds"]
            near = metrics.get(f"{stage}_psnr")
            against = f", {near:.1f} dB PSNR against the teacher" if near else ""
            yield f"{stage}: {size:.2f} MB, {seconds:.3g} s a picture{against}"
    if "prompt_agreement" in metrics:
        made = f"{metrics['count']:,} samples on the {metrics['backend']} backend"
        yield f"prompt agreement {metrics['prompt_agreement']:.1%}, over {made}"
        if "unseen_count" in metrics:
            share, size = metrics["unseen_prompt_agreement"], metrics["unseen_count"]
            yield f"on classes kept out of training: {share:.1%} of {size}"
        accuracy = metrics["judge_accuracy"]
        yield f"the judge is right on {accuracy:.1%} of real {metrics['split']} images"
    if "kernel_distance" in metrics:
        value, low, high, size, split = (
            metrics[f"kernel_distance{end}"] for end in ("", "_low", "_high", "_count", "_split")
        )
        real = f"{size:,} real images" + ("" if split == "all" else f" of the {split} split")
        yield f"kernel_distance {value:.3g} (95% interval {low:.3g} to {high:.3g}), to {real}"
    if "clip_ratio" in metrics:
        ratio, low, high = (metrics[f"clip_ratio{end}"] for end in ("", "_low", "_high"))
        split = metrics.get("split", "validation")
        yield f"clip_ratio {ratio:.3f} (95% interval {low:.3f} to {high:.3f}), {split} captions"
