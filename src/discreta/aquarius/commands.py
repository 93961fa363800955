"""What the `discreta aquarius` commands do, and print."""

import importlib.util
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from discreta.aquarius.config import Config
from discreta.aquarius.conversion import workflow as conversion
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.evaluation.evaluate import evaluate, own_prompts
from discreta.aquarius.evaluation.report import Subject, write_results
from discreta.aquarius.evaluation.results import summary
from discreta.aquarius.lowbit import backends
from discreta.aquarius.lowbit.packed_file import PACKED
from discreta.aquarius.pipeline.requests import seed_range
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.aquarius.run import workflow
from discreta.aquarius.run.distilling import student_config
from discreta.aquarius.run.study import Study
from discreta.aquarius.serving.caption_files import open_captions
from discreta.aquarius.serving.painters import Painter, Settings, open_painter
from discreta.aquarius.serving.records import file_name, recorded_png
from discreta.aquarius.serving.sample_folder import check_captions, draw_captions
from discreta.aquarius.serving.studio import Studio
from discreta.aquarius.storage.hub import model_here_or_on_hub
from discreta.aquarius.storage.importing import import_pipeline
from discreta.aquarius.storage.model_file import ModelFile, find_model_file
from discreta.aquarius.storage.original import import_original
from discreta.aquarius.storage.provenance import with_paths
from discreta.aquarius.storage.stored import StoredModel
from discreta.console import is_main_process, progress
from discreta.devices import resolve_device
from discreta.errors import DiscretaError
from discreta.files import existing, filling, read_json, unused_folder, writable_folder, write_new
from discreta.hub import is_hub_id, offline_if_possible
from discreta.studies.running import print_study
from discreta.training.evaluating import print_results, report_folder
from discreta.training.logs import read_rows
from discreta.training.run_folder import enclosing_run


def train(arguments: Namespace) -> None:
    _train(Config.load(arguments.config, arguments.overrides))


def distill(arguments: Namespace) -> None:
    _train(student_config(arguments.run, arguments.out, arguments.steps, arguments.overrides))


def convert(arguments: Namespace) -> None:
    asked = arguments.source, arguments.prompts_file, arguments.config, arguments.overrides
    conversion.convert(Request.check(*asked), arguments.out)
    _print_run(arguments.out)


def study(arguments: Namespace) -> None:
    print_study(Study.of(arguments.config, arguments.overrides))


def _train(config: Config) -> None:
    _print_run(workflow.train(config))


def _print_run(run: Path) -> None:
    if is_main_process():
        metrics = read_json(run / "report" / "metrics.json")
        print(*summary(metrics), sep="\n")
        step = metrics["step"]
        weights = f"the last checkpoint, of step {step:,}"
        if metrics.get("kept") == "rounded":
            weights = "rounded, and not trained"
        size = f"packed: {metrics['file_bytes'] / 1e6:.2f} MB"
        print(f"model:   {run / 'model'} ({weights}; {size})")
        print(f"samples: {run / 'report' / 'samples.png'}")
        print(f"report:  {run / 'report' / 'report.html'}")


def sample(arguments: Namespace) -> None:
    writable_folder(arguments.out)
    if arguments.prompts and arguments.prompts_file:
        raise DiscretaError("give prompts after the model, or --prompts FILE, and not both")
    for prompt in arguments.prompts:
        if re.fullmatch(r"\S{1,200}\.(txt|csv|tsv|jsonl?)", prompt) and Path(prompt).is_file():
            raise DiscretaError(f"{prompt} is a file; to draw its captions, use --prompts {prompt}")
    for path in _sample_file(arguments) if arguments.prompts_file else _sample_prompts(arguments):
        print(path, flush=True)


def _sample_prompts(arguments: Namespace) -> Iterator[Path]:
    texts = arguments.prompts or [""]
    seeds = seed_range(arguments.seed, len(texts) * arguments.count)
    painter, settings = _open_to_sample(arguments)
    if not arguments.prompts and painter.takes_text:
        raise DiscretaError("this model draws from text; give a prompt after it, or --prompts FILE")
    painter.check_texts([t for t in dict.fromkeys([*texts, arguments.negative_prompt]) if t])
    prompts = painter.encode(texts, arguments.negative_prompt)
    painter.release_text_encoder()
    painter.announce(prompts, settings, len(seeds))
    size = arguments.batch_size or painter.batch_size
    numbers = count()  # for all the pictures, so that a name that is taken is tried only once
    for start in progress(range(0, len(seeds), size), "generating"):
        batch = seeds[start : start + size]
        rows = [(seed - arguments.seed) // arguments.count for seed in batch]
        images = painter.draw_shown(prompts, rows, batch, settings)
        for image, row, seed in zip(images, rows, batch, strict=True):
            png = recorded_png(image, painter, texts[row], seed, settings)
            yield write_new((arguments.out / file_name(n, texts[row]) for n in numbers), png)


def _sample_file(arguments: Namespace) -> Iterator[Path]:
    with open_captions(arguments.prompts_file) as captions:
        painter, settings = _open_to_sample(arguments)
        if not painter.takes_text:
            raise DiscretaError("this model is unconditional, and takes no --prompts; use --count")
        check_captions(painter, captions)
        painter.check_texts([arguments.negative_prompt or ""])
        first = painter.encode([next(iter(captions))["text"]], None)
        painter.announce(first, settings, captions.count * arguments.count)
        yield from draw_captions(
            painter,
            captions,
            arguments.out,
            settings,
            repeats=arguments.count,
            batch_size=arguments.batch_size or painter.batch_size,
            low_memory=arguments.low_memory,
            seed=arguments.seed,
        )


def _open_to_sample(arguments: Namespace) -> tuple[Painter, Settings]:
    backend = arguments.backend
    if arguments.low_memory and backend == "auto":
        backend = backends.for_low_memory(resolve_device(arguments.device))
    painter = _open(arguments, backend)
    if arguments.low_memory:
        painter.decode_in_tiles()
    settings = {key: getattr(arguments, key) for key in ("negative_prompt", "height", "width")}
    settings |= _sampling_options(arguments)
    painter.check(settings)
    return painter, settings


def serve(arguments: Namespace) -> None:
    if not importlib.util.find_spec("gradio"):
        raise DiscretaError("the page needs gradio; in a clone, run: pip install '.[ui]'")
    from discreta.aquarius.serving import server

    with server.listen(arguments.port) as listener:
        studio = offline_if_possible(lambda: Studio(_open(arguments, arguments.backend)))
        name = arguments.run if is_hub_id(arguments.run) else existing(arguments.run).resolve().name
        server.serve(studio, name, studio.painter.examples(), listener)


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
        fid=arguments.fid,
        inception_weights=arguments.inception_weights,
        seed=arguments.seed,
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
        from discreta.aquarius.export import folder, web
    except ModuleNotFoundError as error:
        raise DiscretaError(
            f"export needs {error.name}; in a clone, run: pip install '.[onnx]'"
        ) from error
    keys = ("steps", "solver", "guidance_scale")
    sampling = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    page = None
    if arguments.web:
        named = enclosing_run(arguments.run) or existing(arguments.run)
        training = with_paths(ModelFile.read(location).training, location.absolute())
        page = web.Page(named.resolve().name, partial(own_prompts, training))
    folder.export(location, out, [arguments.height, arguments.width], sampling, page)
    for file in sorted(out.glob("*.onnx*")):
        print(f"{file}: {file.stat().st_size / 1e6:.2f} MB")
    if (out / "draw.py").exists():
        prompt = "a prompt" if (out / "tokenizer.json").exists() else ""
        print("draw with:", shlex.join(["python", str(out / "draw.py"), prompt, "picture.png"]))
    if page:
        serving = shlex.join(["python", "-m", "http.server", "-b", "127.0.0.1", "-d", str(out)])
        print(f"see the page at http://127.0.0.1:8000 with: {serving}")


def import_(arguments: Namespace) -> None:
    out = unused_folder(arguments.out)
    source = arguments.source
    if Path(source).expanduser().is_file() or source.endswith(".safetensors"):
        with filling(out) as scratch:
            file = import_original(existing(source), scratch, arguments.text_encoder, arguments.vae)
        print(f"{out}: {file.mode}, step {file.training['step']:,}")
        return
    if arguments.text_encoder or arguments.vae:
        raise DiscretaError("a pipeline has its own encoders; leave --text-encoder and --vae out")
    path = model_here_or_on_hub(import_pipeline(source, out), with_encoders=False)
    header = PACKED.peek(path)
    print(
        f"{out}: {len(header['layers']):,} {header['mode']} layers in groups of "
        f"{header['group_size']}; the {path.parent.name} takes {path.stat().st_size / 1e6:,.2f} MB"
    )


def _open(arguments: Namespace, backend: str) -> Painter:
    encoders = {"text_encoder": arguments.text_encoder, "vae": arguments.vae}
    painter = open_painter(arguments.run, backend, arguments.device, **encoders)
    painter.add_loras(arguments.lora)
    return painter


def _sampling_options(arguments: Namespace) -> dict[str, Any]:
    return {
        "num_inference_steps": arguments.steps,
        "solver": arguments.solver,
        "guidance_scale": arguments.guidance_scale,
        "guidance_interval": arguments.guidance_interval,
    }
