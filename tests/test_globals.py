import logging
import random
import signal
import warnings

import huggingface_hub
import matplotlib
import numpy as np
import pytest
import torch
import transformers
from diffusers import AutoencoderKL
from support import aquarius_config, didicm_config, picture, seeded

from discreta import aquarius, didicm


def global_state():
    return {
        "python": random.getstate(),
        "numpy": repr([np.asarray(part).tolist() for part in np.random.get_state()]),
        "torch": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "loggers": [logging.getLogger(name).level for name in ("", "transformers", "diffusers")],
        "bars": huggingface_hub.utils.are_progress_bars_disabled(),
        "their bars": transformers.utils.logging.is_progress_bar_enabled(),
        "plots": matplotlib.rcParams["font.size"],
        "warning text": warnings.formatwarning,
    }


def use_didicm(data):
    run = didicm.train(didicm_config("run", data, {"augment.mixup": 1}))
    didicm.Classifier.load(run).predict([picture(0)])


def use_aquarius(data):
    run = aquarius.train(aquarius_config("run", data, {"latents.vae": "vae"}))
    aquarius.AquariusPipeline.from_pretrained(run)("a", generator=seeded())


@pytest.mark.parametrize("use", [use_didicm, use_aquarius])
def test_training_and_using_a_model_leave_every_global_as_it_was(use, captioned, classes):
    AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).save_pretrained("vae")
    before = global_state()
    use(classes if use is use_didicm else captioned)
    assert [key for key, value in global_state().items() if value != before[key]] == []
