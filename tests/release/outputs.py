"""What a user gets from a stored model. A release and today's code both run these functions."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from release.running import command

from discreta import aquarius, didicm

PROMPTS = ["a red seven", "a ant", "picture number 3", "a picture " * 20 + "number 3"]


def predictions(run, data, name):
    images = sorted(data.glob("table/images/*"))[:4] + sorted(data.glob("wide/ant/*"))[:2]
    if "16-bit" in name:
        images += sorted(data.glob("16-bit/*/0.png"))
    if "network" in name:
        network = runpy.run_path(f"{data}/script.py")["Network"]()
        return {"probabilities": didicm.Classifier.load(run, network=network).predict_proba(images)}
    classifier = didicm.Classifier.load(run)
    printed = json.loads(command("didicm", "predict", run, *images, "--json").out)
    other = (
        classifier if "cross-entropy" in name else classifier.with_sampler(solver="euler", steps=3)
    )
    return {
        "classes": classifier.classes,
        "probabilities": classifier.predict_proba(images),
        "euler": other.predict_proba(images),
        "printed": printed,
    }


def novelty(run, data):
    return didicm.Classifier.load(run).novelty(sorted(data.glob("wide/*/0.jpg")))


def evaluation(run):
    """Return the figures of `eval`, which has to find the run's own held-out images again."""
    printed = json.loads(command("didicm", "eval", shutil.copytree(run, "run"), "--json").out)
    return {key: printed[key] for key in ("split", "count", "top1", "nll", "ece")}


def audit(run):
    words = "didicm", "audit", shutil.copytree(run, "run"), "--json"
    return {
        "suspects": json.loads(command(*words).out),
        "duplicates": json.loads(command(*words, "--duplicates").out),
    }


def pictures(model, name=""):
    pipeline = aquarius.AquariusPipeline.from_pretrained(
        model, backend="dense", dtype=torch.float32
    )
    prompts = {"num_images_per_prompt": 2} if "ddpm" in name else {"prompt": PROMPTS}

    def draw(**options):
        generator = torch.Generator().manual_seed(0)
        return pipeline(**prompts, generator=generator, output_type="np", **options).images

    if "ddpm" in name or "student" in name:
        return {"defaults": draw()}
    return {
        "defaults": draw(),
        "unguided": draw(num_inference_steps=2, guidance_scale=1, height=16, width=24),
        "negative prompt": draw(num_inference_steps=2, negative_prompt="a Bee"),
    }


def sampled(model):
    flags = "--backend", "dense", "--out", "samples"
    paths = command("aquarius", "sample", model, *PROMPTS[:3], *flags).out.splitlines()
    return {Path(path).name: np.asarray(Image.open(path)) for path in paths}


def redrawn(model, picture):
    record = json.loads(Image.open(picture).text["discreta"])
    pipeline = aquarius.AquariusPipeline.from_pretrained(model, record["backend"])
    generator = torch.Generator().manual_seed(record["seed"])
    return np.asarray(
        pipeline(record["prompt"], generator=generator, **record["settings"]).images[0]
    )


def save_pipeline(run):
    aquarius.AquariusPipeline.from_pretrained(run, backend="dense").save_pretrained("saved")


def save_bare_unet():
    unet = aquarius.build_unet(block_out_channels=(32, 64), cross_attention_dim=32)
    aquarius.save_packed(unet, "unet.safetensors")


@torch.no_grad()
def denoised(file):
    unet = aquarius.load_packed(file, "dense", dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(2, unet.config.in_channels, 4, 4, generator=generator)
    text = torch.randn(2, 3, unet.config.cross_attention_dim, generator=generator)
    return unet(latents, torch.tensor([10, 900]), text).sample.numpy()


def _module():
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, 40), torch.nn.Linear(40, 2))


def save_module():
    module = aquarius.make_lowbit(_module(), group_size=32, skip=["4"])
    module(torch.randn(8, 3, 4, 4))  # for the batch norm's statistics
    aquarius.save_packed(module, "module.safetensors")


@torch.no_grad()
def module_output(file):
    module = aquarius.load_packed(file, "dense", into=_module()).eval()
    return module(torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))).numpy()


def save_stock_pipeline(source):
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained(source)
    aquarius.save_packed(aquarius.make_lowbit(pipeline.unet, skip=["conv_in"]), "unet.safetensors")
    pipeline.unet = aquarius.load_packed("unet.safetensors")
    pipeline.save_pretrained("saved")


def stock_pictures(folder, unet=None):
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained(folder)
    opened = type(pipeline.unet).__name__
    pipeline.unet = aquarius.load_packed(unet or folder / "unet" / "unet.safetensors", "dense")
    generator = torch.Generator().manual_seed(0)
    images = pipeline(generator=generator, num_inference_steps=2, output_type="np").images
    return {"is a UNet": "UNet" in opened, "images": images}


def exported_classifier(run):
    """Export to `model.onnx`, and return what the file gives."""
    from onnxruntime import InferenceSession

    command("didicm", "export", run, "--out", "model.onnx")
    session = InferenceSession("model.onnx")
    shape = 3, *session.get_inputs()[0].shape[1:]
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    stated = session.get_modelmeta().custom_metadata_map
    return {
        "probabilities": session.run(["probabilities"], {"pixels": pixels})[0],
        **{key: json.loads(stated[key]) for key in ("classes", "preparation")},
    }


def exported_pipeline(run):
    """Export to `exported`, and return the sampler's table and what each graph gives."""
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    def call(graph, **inputs):
        return InferenceSession(f"exported/{graph}.onnx").run(None, inputs)

    command("aquarius", "export", run, "--out", "exported")
    sampling = json.loads(Path("exported/sampling.json").read_text())
    tokenizer = Tokenizer.from_file("exported/tokenizer.json")
    tokenizer.enable_truncation(tokenizer.padding["length"])  # the changelog's upgrade step
    texts = tokenizer.encode_batch(PROMPTS)
    ids = np.array([text.ids for text in texts])
    seen = np.array([text.attention_mask for text in texts])
    context, mask = call("text_encoder", input_ids=ids, attention_mask=seen)
    noise = np.random.default_rng(0).standard_normal((len(ids), *sampling["latents"]), np.float32)
    times = np.full(len(ids), 500, np.float32)
    return {
        "steps": sampling["steps"],
        "unet": call("unet", latents=noise, timestep=times, context=context, mask=mask),
        "decoder": call("decoder", latents=noise),
    }
