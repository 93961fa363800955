"""Converting a text-to-image model from prompts alone, on Fashion-MNIST and on one thread.

The teacher is trained here, and saved as a stock `StableDiffusionPipeline`. The student gets half
of its training time, and so does a ternary model that trains on the real images from nothing.
"""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import fashion
import numpy as np
import torch
from aquarius_compare import trained
from diffusers import AutoencoderKL
from full_size import clip_text_parts
from harness import hardware, print_table

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.conversion import drawing, workflow
from discreta.aquarius.conversion.request import Request
from discreta.aquarius.encoders.codec import to_tensor
from discreta.aquarius.evaluation.scoring import class_prompts
from discreta.aquarius.storage.model_file import ModelFile, find_model_file
from discreta.data.captioned import Captioned
from discreta.training import budget

BETAS, TOKENS = (0.00085, 0.012), 24
AS_STABLE_DIFFUSION = {
    "text": {"max_tokens": TOKENS, "normalize": False, "mask": False, "encoder_mask": False},
    "diffusion": {"schedule": "scaled_linear", "betas": BETAS, "prediction": "v"},
}


def train_vae(folder: Path, steps: int) -> None:
    """Train an autoencoder from 28 x 28 pixels to 7 x 7 x 4 latents, on the training split."""
    data = fashion.splits()["train"]
    torch.manual_seed(0)
    vae = AutoencoderKL(
        block_out_channels=(8, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
    )
    optimizer = torch.optim.AdamW(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)

    def batch(size: int) -> torch.Tensor:
        rows = torch.randint(len(data), (size,)).tolist()
        return to_tensor([data.load(row) for row in rows], (28, 28))

    for _ in range(steps):
        posterior = vae.encode(images := batch(32)).latent_dist
        error = (vae.decode(posterior.sample()).sample - images).square().mean()
        optimizer.zero_grad()
        (error + 1e-5 * posterior.kl().mean()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        vae.register_to_config(
            scaling_factor=1 / float(vae.encode(batch(512)).latent_dist.mean.std())
        )
    vae.save_pretrained(folder)


def write_stock_pipeline(out: Path, model: Path) -> None:
    file = ModelFile.read(find_model_file(model))
    unet = diffusers.UNet2DConditionModel(**file.blueprint.config | {"sample_size": 7})
    unet.load_state_dict(file.latent_weights())
    scheduler = diffusers.DDIMScheduler(
        1000,
        *BETAS,
        "scaled_linear",
        clip_sample=False,
        steps_offset=1,
        prediction_type="v_prediction",
    )
    vae = AutoencoderKL.from_pretrained(out / "vae", low_cpu_mem_usage=False)
    diffusers.StableDiffusionPipeline(
        vae, *text_parts(), unet, scheduler, None, None, requires_safety_checker=False
    ).save_pretrained(out / "stock")


def text_parts() -> tuple:
    torch.manual_seed(0)
    return clip_text_parts(128, TOKENS)


def convert(out: Path, minutes: float) -> float:
    """Return the minutes of this process's own time that the whole conversion took."""
    prompts = class_prompts(fashion.splits()["train"].classes, fashion.RECIPE.data)
    (out / "prompts.txt").write_text("\n".join(prompts))
    keys = [f"train.minutes={minutes}", "sampling.steps=8", "sampling.guidance_scale=3"]
    keys += ["teacher.guidance_scale=2", "train.batch_size=16"]
    request = Request.check(str(out / "stock"), out / "prompts.txt", None, keys)
    clock, start = SimpleNamespace(perf_counter=time.process_time), time.process_time()
    with (
        mock.patch.object(budget, "time", clock),
        mock.patch.object(drawing, "time", clock),
        mock.patch.object(workflow, "time", clock),
    ):
        workflow.convert(request, out / "student")
    return (time.process_time() - start) / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=6, help="of the teacher's training")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/aquarius-convert-text"))
    options = parser.parse_args()
    out, half = options.out.resolve(), options.minutes / 2
    torch.set_num_threads(1)
    print(hardware(torch.device("cpu")))
    if not (out / "vae").exists():
        for part in text_parts():
            part.save_pretrained(out / "text")
        train_vae(out / "vae", 400)
    keys = AS_STABLE_DIFFUSION | {"text.encoder": out / "text", "latents.vae": out / "vae"}
    some = fashion.splits()["train"].subset(np.arange(20_000))
    given = {"train": Captioned.from_labels(some, fashion.RECIPE.data.caption_template)}
    keys |= {"data.path": None, "data.image_size": 28}
    trained(out / "float", keys | {"model.mode": "float", "train.minutes": options.minutes}, given)
    if not (out / "stock").exists():
        write_stock_pipeline(out, out / "float")
    if not (out / "student" / "model").exists():
        print(f"the conversion took {convert(out, half):.2f} minutes of its {half:g}")
    trained(out / "from-nothing", keys | {"train.minutes": half}, given)
    rows, shown = [], []
    for name in ("student/teacher", "student", "from-nothing"):
        pipeline = AquariusPipeline.from_pretrained(out / name)
        sampling = {"num_inference_steps": 8, "guidance_scale": 1}
        distance, agreement, images = fashion.score(pipeline, "test", options.count, **sampling)
        rows.append([name, f"{distance:.1f}", f"{agreement:.1%}"])
        shown.append(images[:10])
    print_table(["", "Fréchet (not FID)", "prompt agreement"], rows)
    fashion.write_rows(out / "samples.png", shown)


if __name__ == "__main__":
    main()
