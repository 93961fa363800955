"""What the `discreta aquarius` commands do, and print."""

import json
import re
from argparse import Namespace
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from discreta.aquarius import workflow
from discreta.aquarius.config import Config
from discreta.aquarius.evaluation import ClipTest, generate, prompt_agreement
from discreta.aquarius.judges import LabelJudge
from discreta.aquarius.model_file import PACKED
from discreta.aquarius.original import import_original
from discreta.aquarius.pipeline import AquariusPipeline
from discreta.aquarius.report import write_grid, write_run_report
from discreta.aquarius.splits import Splits, make_splits
from discreta.aquarius.stored import StoredModel
from discreta.console import is_main_process, note
from discreta.data.captioned import caption_for
from discreta.errors import DiscretaError
from discreta.files import existing, read_json, replacing, unused_folder, write_json
from discreta.training.logs import read_rows
from discreta.training.run_folder import enclosing_run, report_folder


def train(arguments: Namespace) -> None:
    run = workflow.train(Config.load(arguments.config, arguments.overrides))
    if is_main_process():
        metrics = read_json(run / "report" / "metrics.json")
        print(f"validation loss {metrics['val_loss']:.4g} at step {metrics['step']:,}")
        _print_metrics(metrics)
        print(f"model:   {run / 'model'} (packed UNet: {metrics['file_bytes'] / 1e6:.2f} MB)")
        print(
            f"samples: {run / 'report' / 'samples.png'}\nreport:  {run / 'report' / 'report.html'}"
        )


def sample(arguments: Namespace) -> None:
    backend = (
        "unpack" if arguments.low_memory and arguments.backend == "auto" else arguments.backend
    )
    pipeline = AquariusPipeline.from_pretrained(
        arguments.run,
        backend,
        device=arguments.device,
        text_encoder=arguments.text_encoder,
        vae=arguments.vae,
    )
    if arguments.low_memory:
        pipeline.enable_vae_tiling()
    prompts = pipeline.encode_prompt(arguments.prompts, arguments.negative_prompt)
    pipeline.release_text_encoder()
    sizes = {key: getattr(arguments, key) for key in ("height", "width", "batch_size")}
    images = generate(pipeline, prompts, **sizes, **_sampling_options(arguments))
    for index, (image, prompt) in enumerate(zip(images, arguments.prompts, strict=True)):
        path = _free_name(arguments.out, index, prompt)
        with replacing(path) as scratch:
            image.save(scratch)
        print(path)


def eval_(arguments: Namespace) -> None:
    pipeline = AquariusPipeline.from_pretrained(
        arguments.run, arguments.backend, device=arguments.device
    )
    config, splits = _evaluation_data(pipeline.unet.file.training, arguments.data)
    evaluation, options = config.evaluation, _sampling_options(arguments)
    if splits.labelled and not arguments.clip_model:
        real, held_out = splits.labelled
        judge = LabelJudge(real, pipeline.settings.height, pipeline.device)
        size = arguments.count or evaluation.count
        measured, images = prompt_agreement(pipeline, judge, held_out, config, size, **options)
        prompts = [caption_for(name, config.data.caption_template) for name in real.classes]
    else:
        model = arguments.clip_model or evaluation.clip_model
        test = ClipTest(pipeline, splits.final, model, arguments.count or evaluation.clip_captions)
        (measured, images), prompts = test(pipeline, **options), test.captions
    metrics = {"backend": pipeline.unet.backend, "split": splits.final_name, "count": len(images)}
    metrics |= measured
    report, shown = (
        arguments.out or report_folder(arguments.run, usual=False),
        min(30, len(prompts)),
    )
    write_grid(report / "samples.png", images[:shown], prompts[: min(shown, len(images))])
    write_json(report / "metrics.json", metrics)
    run = enclosing_run(arguments.run)
    write_run_report(report, read_rows(run) if run else [], metrics)
    if arguments.json:
        note(f"evaluated on: {splits.final_name}; report: {report / 'report.html'}")
        print(json.dumps(metrics, indent=2))
    else:
        _print_metrics(metrics)
        print(f"report: {report / 'report.html'}")


def pack(arguments: Namespace) -> None:
    out: Path = arguments.out
    if out.exists():
        try:
            PACKED.peek(out)
        except DiscretaError:
            raise DiscretaError(f"{out} exists and is no packed model; choose another") from None
    stored = StoredModel.open(arguments.run)
    file = stored.packed(arguments.mode)
    stored.parts.write_file(file.compacted() if arguments.compact else file, out)
    step, size = file.training.get("step", 0), out.stat().st_size
    print(f"{out}: {file.mode}, step {step:,}, {size / 1e6:.2f} MB")


def import_(arguments: Namespace) -> None:
    out = unused_folder(arguments.out)
    file = import_original(existing(arguments.file), out, arguments.text_encoder, arguments.vae)
    print(f"{out}: {file.mode}, step {file.training['step']:,}")


def _sampling_options(arguments: Namespace) -> dict[str, Any]:
    return {
        "seed": arguments.seed,
        "num_inference_steps": arguments.steps,
        "guidance_scale": arguments.guidance_scale,
    }


def _evaluation_data(training: Mapping[str, Any], path: str | None) -> tuple[Config, Splits]:
    config = Config(**training.get("config", {}))
    if path:
        config = config.updated({"data.path": path, "data.unseen_classes": []})
        return config, make_splits(config).whole()
    if not training.get("data_fingerprint"):
        raise DiscretaError("this model does not know where its data is; pass --data PATH")
    splits = make_splits(config)
    if splits.final_name != "test" and splits.fingerprint() != training["data_fingerprint"]:
        raise DiscretaError(
            f"{config.data.path} has changed since training, so its validation split "
            "could now hold training images; pass --data PATH"
        )
    return config, splits


def _free_name(folder: Path, index: int, prompt: str) -> Path:
    """Return a name from the prompt's words that overwrites nothing."""
    words = re.sub(r"[\W_]+", "-", prompt.lower())[:50].strip("-") or "image"
    names = (folder / f"{number:03d}-{words}.png" for number in count(index))
    return next(path for path in names if not path.exists())


def _print_metrics(metrics: Mapping[str, Any]) -> None:
    if "prompt_agreement" in metrics:
        made = f"{metrics['count']:,} samples on the {metrics['backend']} backend"
        print(f"prompt agreement {metrics['prompt_agreement']:.1%}, over {made}")
        if "unseen_count" in metrics:
            share, size = metrics["unseen_prompt_agreement"], metrics["unseen_count"]
            print(f"on classes kept out of training: {share:.1%} of {size}")
        accuracy = metrics["judge_accuracy"]
        print(f"the judge is right on {accuracy:.1%} of real {metrics['split']} images")
    if "clip_ratio" in metrics:
        ratio, low, high = (metrics[f"clip_ratio{end}"] for end in ("", "_low", "_high"))
        split = metrics.get("split", "validation")
        print(f"clip_ratio {ratio:.3f} (95% interval {low:.3f} to {high:.3f}), {split} captions")
