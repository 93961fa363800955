import numpy as np
import torch
from PIL import Image
from support import aquarius_config, seeded

from discreta.aquarius import AquariusPipeline
from discreta.aquarius.run.workflow import fit
from discreta.data.captioned import Captioned

COLOURS = {"red": (220, 40, 40), "green": (40, 220, 40), "blue": (40, 40, 220)}


def test_a_short_run_draws_the_colour_that_the_caption_names():
    """A model that ignored captions would draw any colour, and one with a wrong target none."""
    pairs = [(Image.new("RGB", (4, 4), rgb), name) for name, rgb in COLOURS.items()] * 8
    keys = {
        "data.image_size": 4,
        "data.find_copies": False,  # it repeats three images, and all must train
        "latents.patch": 1,
        "optimizer.lr": 2e-2,
        "train": {"steps": 150, "batch_size": 12, "ema_decay": 0},
    }
    run, *_ = fit(aquarius_config("run", None, keys), {"train": Captioned.from_dataset(pairs)})
    pipeline = AquariusPipeline.from_pretrained(run, "dense", dtype=torch.float32)
    options = {"num_inference_steps": 4, "guidance_scale": 1, "num_images_per_prompt": 8}
    images = pipeline(list(COLOURS), generator=seeded(), output_type="np", **options).images
    wanted = np.repeat(list(COLOURS.values()), 8, 0)[:, None, None] / 255
    assert np.abs(images - wanted).mean() < 0.1  # another of the colours is 0.47 away
