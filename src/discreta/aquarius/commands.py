"""What the `discreta aquarius` commands do, and print."""

import importlib.util
import shlex
from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import Any

from discreta.aquarius.config import Config
from discreta.aquarius.conversion import workflow as conversion
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.evaluation.duration import seconds_a_step
from discreta.aquarius.evaluation.evaluate import evaluate, own_prompts
from discreta.aquarius.evaluation.report import write_results
from discreta.aquarius.evaluation.results import summary
from discreta.aquarius.evaluation.scoring import generate_each
from discreta.aquarius.evaluation.subject import Subject
from discreta.aquarius.lowbit import backends
from discreta.aquarius.lowbit.packed_file import PACKED
from discreta.aquarius.pipeline.prompts import EncodedPrompts
from discreta.aquarius.pipeline.requests import seed_range, warn_of_new_size
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline, picture_size
from discreta.aquarius.run import workflow
from discreta.aquarius.run.distilling import student_config
from discreta.aquarius.serving.records import file_name, recorded_png
from discreta.aquarius.serving.studio import Studio
from discreta.aquarius.storage.model_file import find_model_file
from discreta.aquarius.storage.original import import_original
from discreta.aquarius.storage.stored import StoredModel
from discreta.console import duration, is_main_process, note
from discreta.devices import resolve_device
from discreta.errors import DiscretaError
from discreta.files import existing, filling, read_json, unused_folder, writable_folder, write_new
from discreta.hub import offline_if_possible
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
        print(*summary(metrics), sep="\n")
        step = metrics["step"]
        weights = f"the last checkpoint, of step {step:,}" if step else "rounded, and not trained"
        size = f"packed UNet: {metrics['file_bytes'] / 1e6:.2f} MB"
        print(f"model:   {run / 'model'} ({weights}; {size})")
        print(f"samples: {run / 'report' / 'samples.png'}")
        print(f"report:  {run / 'report' / 'report.html'}")


def sample(arguments: Namespace) -> None:
    writable_folder(arguments.out)
    texts = arguments.prompts or [""]
    seeds = seed_range(arguments.seed, len(texts) * arguments.count)
    backend = arguments.backend
    if arguments.low_memory and backend == "auto":
        backend = backends.for_low_memory(resolve_device(arguments.device))
    pipeline = _open(arguments, backend)
    if arguments.low_memory:
        pipeline.enable_vae_tiling()
    if not arguments.prompts and pipeline.text_encoder.takes_text:
        raise DiscretaError("this model draws from text; give a prompt after it")
    prompts = pipeline.encode_prompt(texts, arguments.negative_prompt)
    pipeline.release_text_encoder()
    asked = {"height": arguments.height, "width": arguments.width, **_sampling_options(arguments)}
    warn_of_new_size(pipeline, *picture_size(pipeline, arguments.height, arguments.width))
    _announce_long_work(pipeline, prompts, arguments)
    images = generate_each(
        pipeline, prompts, batch_size=arguments.batch_size, repeats=arguments.count, **asked
    )
    asked["negative_prompt"] = arguments.negative_prompt
    numbers = count()  # for all the pictures, so that a name that is taken is tried only once
    for index, image in enumerate(images):
        prompt = texts[index // arguments.count]
        png = recorded_png(image, pipeline, prompt, **asked | {"seed": seeds[index]})
        names = (arguments.out / file_name(number, prompt) for number in numbers)
        print(write_new(names, png), flush=True)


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
    run = enclosing_run(arguments.run)
    found = evaluate(
        pipeline,
        arguments.data,
        arguments.count,
        arguments.clip_model,
        arguments.feature_model,
        run=run,
        overrides=arguments.overrides,
        **_sampling_options(arguments),
    )
    history = read_rows(run) if run else []
    subject = Subject.of(run or arguments.run, pipeline.encoders.training, arguments.data)
    metrics = found.metrics
    write_results(
        report, found.images, found.prompts, history, metrics, found.neighbours, subject=subject
    )
    print_results(metrics, "\n".join(summary(metrics)), report, arguments.json)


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
    stored.encoders.write_file(
        file.compacted() if arguments.compact else file, out, arguments.embed_encoders
    )
    step, size = file.training.get("step", 0), out.stat().st_size
    print(f"{out}: {file.mode}, step {step:,}, {size / 1e6:.2f} MB")


def export(arguments: Namespace) -> None:
    out, location = unused_folder(arguments.out), find_model_file(arguments.run)
    try:
        from discreta.aquarius.export import folder
    except ModuleNotFoundError as error:
        raise DiscretaError(
            f"export needs {error.name}; in a clone, run: pip install '.[onnx]'"
        ) from error
    keys = ("steps", "solver", "guidance_scale")
    sampling = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    folder.export(location, out, [arguments.height, arguments.width], sampling)
    for file in sorted(out.glob("*.onnx*")):
        print(f"{file}: {file.stat().st_size / 1e6:.2f} MB")
    if (out / "draw.py").exists():
        print("draw with:", shlex.join(["python", str(out / "draw.py"), "a prompt", "picture.png"]))


def import_(arguments: Namespace) -> None:
    out = unused_folder(arguments.out)
    original = existing(arguments.file)
    with filling(out) as scratch:
        file = import_original(original, scratch, arguments.text_encoder, arguments.vae)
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
    steps = len(prompts) * arguments.count * (arguments.steps or settings.sampling.steps)
    if seconds and seconds * steps > _LONG_SECONDS:
        note(
            f"sampling at {width} x {height} px will take roughly {duration(seconds * steps)}: "
            f"{steps:,} steps of {duration(seconds)}"
        )
        pipeline.set_progress_bar_config(delay=0)
