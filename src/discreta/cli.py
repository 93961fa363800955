"""The `discreta` command. It imports a model, and with it torch, only once a command runs."""

import argparse
import importlib
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from discreta import __version__
from discreta.aquarius.lowbit.backend_table import CHOICES
from discreta.errors import DiscretaError, StoppedError
from discreta.files import check_apart
from discreta.startup import import_quickly
from discreta.streams import lasting_streams

Parser = argparse.ArgumentParser
# A command owns its process. Our own check of loaded weights replaces these libraries' reports.
_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


@lasting_streams()
def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2, and a message without a traceback."""
    parser = build_parser()
    arguments, extra = parser.parse_known_args(argv)
    # argparse cannot collect positional values from both sides of a flag.
    listed = [name for name in ("overrides", "paths", "prompts") if name in arguments]
    if extra and (not listed or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:
        setattr(arguments, listed[0], [*getattr(arguments, listed[0]), *extra])
    if "paths" in arguments:
        arguments.overrides = [word for word in arguments.paths if _is_data_key(word)]
        arguments.paths = [word for word in arguments.paths if not _is_data_key(word)]
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        _check_output(arguments)
        if argv is None:  # the process is the command's own
            import_quickly(arguments.module, getattr(arguments, "unneeded", ()))
        commands = importlib.import_module(arguments.module)
        getattr(commands, arguments.function)(arguments)
        print(end="", flush=True)  # results that cannot be written are an error too
    except StoppedError as stop:
        parser.exit(128 + stop.signal_number, f"{stop}\n")
    except DiscretaError as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:  # a full disk or a missing right, met by a library that we call
        where = f"{error.filename}: " if error.filename else ""
        parser.exit(2, f"error: {where}{error.strerror or error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")


def _check_output(arguments: argparse.Namespace) -> None:
    """Hold every command to the rule that its output never replaces its input."""
    if out := getattr(arguments, "out", None):
        inputs = [getattr(arguments, name, None) for name in ("run", "file", "source")]
        is_run = arguments.command in ("convert", "distill")
        check_apart(_path(str(out)), filter(None, inputs), is_run)


def _is_data_key(word: str) -> bool:
    return bool(re.match(r"data\.\w+=", word)) and not Path(word).exists()


def build_parser() -> Parser:
    parser = Parser("discreta", description="Diffusion where something is discrete.")
    parser.add_argument("--version", action="version", version=f"discreta {__version__}")
    models = parser.add_subparsers(dest="model", required=True)
    _add_didicm(_commands(models, "didicm", "classify images by diffusion over the label"))
    _add_aquarius(_commands(models, "aquarius", "text-to-image diffusion with ternary weights"))
    return parser


def _commands(models: Any, model: str, summary: str) -> Callable[[str, str], Parser]:
    commands = models.add_parser(model, help=summary, description=summary).add_subparsers(
        dest="command", required=True
    )

    def add(name: str, summary: str) -> Parser:
        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        function = f"{name}_" if name in ("eval", "import") else name
        parser.set_defaults(module=f"discreta.{model}.commands", function=function)
        return parser

    inspect = add("inspect", "show how train would read the data, and what it would leave out")
    inspect.add_argument("path", metavar="PATH", help="a folder, a table or a shard")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    _reading_arguments(inspect)
    inspect.set_defaults(module="discreta.inspection")  # a model's package would import torch

    return add


def _add_didicm(add: Callable[[str, str], Parser]) -> None:
    _config_arguments(add("train", "train or resume, evaluate and export; alone, the demo"))

    evaluate = _run_arguments(add("eval", "metrics and an HTML report"))
    evaluate.add_argument("--data", metavar="PATH", help="use every labelled image under PATH")
    evaluate.add_argument("--out", type=_path, metavar="DIR", help="the folder for the report")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="a corruption, as in degrade.noise=0.1; or how to read --data, as in data.page=0",
    )

    predict = _run_arguments(add("predict", "classes and probabilities for files or folders"))
    predict.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")
    predict.add_argument("--top-k", type=_count, default=3, metavar="K", help="classes to show (3)")
    predict.add_argument("--coverage", type=float, help="of the prediction sets, such as 0.95")
    predict.add_argument(
        "--per-class", action=argparse.BooleanOptionalAction, help="sets that cover each class"
    )
    predict.add_argument("--batch-size", type=_count, metavar="N", help="images at a time")
    predict.set_defaults(unneeded=("accelerate", "scipy", "sklearn"))

    audit = _run_arguments(add("audit", "labels that look wrong, and near-duplicates"))
    audit.add_argument("--duplicates", action="store_true", help="list the near-duplicates alone")

    for parser in (predict, audit):
        output = parser.add_mutually_exclusive_group()
        output.add_argument("--json", action="store_true", help="print a JSON list")
        output.add_argument("--csv", action="store_true", help="print CSV")

    export = add("export", "one ONNX file, from pixels to probabilities")
    export.add_argument("run", metavar="RUN", help="a run folder, or the model/ folder in it")
    export.add_argument("--out", type=_path, required=True, metavar="FILE.onnx")

    for parser in (evaluate, predict):
        sampler = parser.add_argument_group("another sampler than the model's own")
        sampler.add_argument("--sampler", dest="method", choices=["cp", "cl", "full"])
        sampler.add_argument("--solver", choices=["exact", "euler"])
        sampler.add_argument("--steps", type=_count, metavar="N")
        sampler.add_argument("--particles", type=_count, metavar="N")

    _config_arguments(add("study", "the paper's table, on any data set"), required=True)

    authors = add("import", "a checkpoint of the authors' code, to a model folder")
    authors.add_argument("file", metavar="FILE", help="a .pth.tar file")
    authors.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    authors.add_argument("--classes", metavar="PATH", help="the class folders, or a list of names")
    authors.add_argument("--image-size", type=_count, metavar="N", help="if the file lacks it")


def _add_aquarius(add: Callable[[str, str], Parser]) -> None:
    _config_arguments(add("train", "train or resume, pack and sample; alone, the demo"))

    sample = _run_arguments(add("sample", "PNGs for prompts or captions; RUN may be a packed file"))
    sample.set_defaults(unneeded=("scipy", "sklearn", "torchvision"))
    sample.add_argument("prompts", nargs="*", metavar="PROMPT", help="none if it is unconditional")
    sample.add_argument(
        "--prompts",
        dest="prompts_file",
        type=_path,
        metavar="FILE",
        help="one on each line; or a table, or COCO's JSON",
    )
    sample.add_argument("--count", type=_count, default=1, metavar="N", help="of each prompt (1)")
    sample.add_argument("--out", type=_path, default="samples", metavar="DIR", help="(samples)")
    sample.add_argument("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    sample.add_argument("--height", type=_count, metavar="N", help="in pixels")
    sample.add_argument("--width", type=_count, metavar="N", help="in pixels")
    sample.add_argument("--batch-size", type=_count, metavar="N", help="at a time (4, or 1)")
    sample.add_argument(
        "--low-memory", action="store_true", help="decode in tiles, on a two-bit backend"
    )

    evaluate = _run_arguments(add("eval", "score a model's samples, and write an HTML report"))
    evaluate.add_argument("--data", metavar="PATH", help="in place of the run's own")
    evaluate.add_argument("--count", type=_count, metavar="N", help="images to generate")
    evaluate.add_argument("--feature-model", metavar="NAME", help="a hub name or a folder")
    evaluate.add_argument("--clip-model", metavar="NAME", help="a hub name or a folder")
    evaluate.add_argument("--fid", action="store_true", help="FID and KID, through torch-fidelity")
    evaluate.add_argument(
        "--inception-weights", type=_path, metavar="FILE", help="for --fid, instead of a download"
    )
    evaluate.add_argument("--out", type=_path, metavar="DIR", help="the folder for the report")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    _reading_arguments(evaluate)

    for parser in (sample, evaluate):
        parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="(0)")
        parser.add_argument("--steps", type=_count, metavar="N", help="denoising steps")
        parser.add_argument("--solver", metavar="NAME", help="dpmpp_2m, dpmpp_2m_sde or ddim")
        parser.add_argument("--guidance-scale", type=float, metavar="X", help="1 is no guidance")
        parser.add_argument(
            "--guidance-interval",
            type=int,
            nargs=2,
            metavar=("LOW", "HIGH"),
            help="guide these timesteps alone, from 0 (clean) to 999 (noise)",
        )

    serve = _run_arguments(add("serve", "a web page to try prompts, on 127.0.0.1"))
    serve.add_argument("--port", type=_port, default=7860, metavar="N", help="(7860; 0 takes any)")

    for parser in (sample, serve):
        parser.add_argument(
            "--lora",
            type=_weighted,
            action="append",
            default=[],
            metavar="NAME[:WEIGHT]",
            help="a LoRA's file, folder or hub name; may be repeated",
        )

    for parser in (sample, evaluate, serve):
        parser.add_argument("--backend", default="auto", help=", ".join(CHOICES))

    convert = add("convert", "make a pretrained model ternary, with itself as the teacher")
    convert.add_argument("source", metavar="SOURCE", help="a diffusers pipeline, or a float model")
    convert.add_argument("--out", type=_path, required=True, metavar="DIR", help="the run folder")
    convert.add_argument(
        "--prompts", dest="prompts_file", type=_path, metavar="FILE", help="one on each line"
    )
    _config_arguments(convert)

    distill = add("distill", "train a student that samples in a few steps, without guidance")
    distill.add_argument("run", metavar="RUN", help="the teacher: a run folder, or a model")
    distill.add_argument(
        "--out", type=_path, required=True, metavar="DIR", help="the student's run"
    )
    distill.add_argument("--steps", type=_count, required=True, metavar="N", help="from 1 to 4")
    distill.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.minutes=10")

    _config_arguments(add("study", "the original report's table, on any data set"), required=True)

    pack = add("pack", "a run, checkpoint or model, to one base-3 file")
    pack.add_argument("run", metavar="RUN", help="a run folder, a checkpoint in one, or a model")
    pack.add_argument("--out", type=_path, required=True, metavar="FILE")
    pack.add_argument("--compact", action="store_true", help="the time-embedding path in 8 bits")
    pack.add_argument("--embed-encoders", action="store_true", help="so that it works offline")
    pack.add_argument("--mode", choices=["ternary", "binary"], help="quantize a float model")

    export = add("export", "a model and its sampler, to ONNX or to a web page")
    export.add_argument("run", metavar="RUN", help="a run folder, a model folder or a packed file")
    export.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    export.add_argument("--web", action="store_true", help="add a page that draws in a browser")
    export.add_argument("--height", type=_count, metavar="N", help="in pixels")
    export.add_argument("--width", type=_count, metavar="N", help="in pixels")
    export.add_argument("--steps", type=_count, metavar="N", help="denoising steps")
    export.add_argument("--solver", metavar="NAME", help="as in sample")
    export.add_argument("--guidance-scale", type=float, metavar="X", help="1 is no guidance")

    original = add("import", "pack, without loss, a pipeline that is ternary or binary already")
    original.add_argument(
        "source",
        metavar="PIPELINE",
        help="a diffusers pipeline's folder or hub name; or the original project's base-3 file",
    )
    original.add_argument("--out", required=True, metavar="DIR", help="a new folder")

    for parser in (sample, serve, original):
        parser.add_argument("--text-encoder", metavar="NAME", help="a hub name or a folder")
        parser.add_argument("--vae", metavar="NAME", help="a hub name or a folder")


def _config_arguments(parser: Parser, required: bool = False) -> None:
    parser.add_argument(
        "--config", required=required, metavar="F", help="a YAML file, or the name of a recipe"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.steps=100")


def _reading_arguments(parser: Parser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="data.KEY=VALUE", help="how to read, as in data.page=0"
    )


def _run_arguments(parser: Parser) -> Parser:
    parser.add_argument("run", metavar="RUN", help="a run folder, or the model/ folder in it")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _weighted(text: str) -> tuple[str, float]:
    found = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+))", text)
    return (found[1], float(found[2])) if found else (text, 1.0)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 to 65535")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text)
