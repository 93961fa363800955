"""What a user gets from a stored model. A release and today's code both run these functions."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from release.running import command

from discreta import aquarius, didicm

PROMPTS = ["a red seven", "a ant", "picture number 3"]


def predictions(run, data):
    images = sorted((data / "table" / "images").iterdir())[:8]
    classifier = didicm.Classifier.load(run, "cpu")
    printed = json.loads(
        command("didicm", "predict", run, *images, "--json", "--device", "cpu").out
    )
    has_sampler = classifier.config.model.objective == "didicm"
    euler = classifier.with_sampler(solver="euler", steps=3) if has_sampler else classifier
    return {
        "classes": classifier.classes,
        "probabilities": classifier.predict_proba(images),
        "euler": euler.predict_proba(images),
        "printed probabilities": [entry["probability"] for entry in printed],
        "printed labels": [entry["label"] for entry in printed],
        "printed sets": [json.dumps(entry["set"]) for entry in printed],
    }


def evaluation(run):
    """Return the figures of `eval`, which has to find the run's own held-out images again."""
    with tempfile.TemporaryDirectory() as out:
        printed = command("didicm", "eval", run, "--json", "--device", "cpu", "--out", out).out
    return {key: json.loads(printed)[key] for key in ("split", "count", "top1", "nll", "ece")}


def pictures(model):
    pipeline = aquarius.AquariusPipeline.from_pretrained(model, "dense", dtype=torch.float32)

    def draw(**options):
        generator = torch.Generator().manual_seed(0)
        return pipeline(PROMPTS, generator=generator, output_type="np", **options).images

    return {
        "defaults": draw(),
        "unguided": draw(num_inference_steps=2, guidance_scale=1, height=16, width=24),
        "negative prompt": draw(num_inference_steps=2, negative_prompt="a Bee"),
    }


def sampled(model):
    with tempfile.TemporaryDirectory() as out:
        flags = ("--backend", "dense", "--device", "cpu", "--out", out)
        paths = command("aquarius", "sample", model, *PROMPTS, *flags).out.splitlines()
        return {
            "names": [Path(path).name for path in paths],
            "pixels": [np.asarray(Image.open(path)) for path in paths],
        }


@torch.no_grad()
def denoised(file):
    unet = aquarius.load_packed(file, "dense", dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(2, unet.config.in_channels, 4, 4, generator=generator)
    text = torch.randn(2, 3, unet.config.cross_attention_dim, generator=generator)
    return {"output": unet(latents, torch.tensor([10, 900]), text).sample.numpy()}
