"""A replayed step gives what the plain network gives, whatever happened since its capture."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from support import TINY_UNET, relative_error, seeded
from torch import nn

from discreta import aquarius
from discreta.aquarius.diffusion.cuda_graphs import GraphKeeper
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.diffusion.guidance import Guidance, guided_network
from discreta.aquarius.networks.conditioning import Conditioning

pytestmark = pytest.mark.cuda
TIMESTEPS = [900, 100]
ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn2"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("graphs") / "unet.safetensors"
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "block_out_channels": (32, 32)}
    aquarius.save_packed(aquarius.build_unet(**TINY_UNET | blocks), path)
    return path


class Sampling:
    """A UNet in float32, in which a small change stands out from the rounding."""

    def __init__(self, file):
        self.unet = aquarius.load_packed(file, "dense", "cuda", torch.float32)
        self.graphs = {1: GraphKeeper()}
        self.x = torch.randn(1, 4, 4, 4, device="cuda")
        self.text = Conditioning(torch.randn(1, 5, 32, device="cuda"))

    def steps(self):
        return guided_network(self.unet, Guidance(1), TIMESTEPS, self.x, [self.text], self.graphs)

    def __call__(self):
        with self.steps() as network:
            return network(-self.x, 1)

    def plain(self):
        return self.unet(-self.x, TIMESTEPS[1], self.text.context).sample


@pytest.fixture
def sampling(file):
    with torch.no_grad():
        yield Sampling(file)


class OtherText(AttnProcessor2_0):
    """A user's processor, which gives the layers another input than the prompt."""

    def __call__(self, attention, x, encoder_hidden_states=None, **options):
        text = None if encoder_hidden_states is None else -9 * encoder_hidden_states
        return super().__call__(attention, x, text, **options)


def add_lora(unet):
    factors = {"lora_A": torch.randn(2, 32), "lora_B": torch.randn(32, 2)}
    layers = (f"{ATTENTION}.to_v", f"{ATTENTION}.to_out.0")  # the first is computed ahead
    unet.load_lora_adapter(
        {f"unet.{layer}.{name}.weight": w for layer in layers for name, w in factors.items()},
        adapter_name="style",
    )


def other_processor(unet, _):
    """This one reads `scale`, and the usual one does not."""
    unet.set_attn_processor(AttnProcessor())
    unet.get_submodule(ATTENTION).scale = 9.0


def replace_layer(unet, _):
    unet.mid_block.resnets[0].nonlinearity = nn.Tanh()


def replace_data(unet, _):
    unet.conv_norm_out.weight.data = 2 * unet.conv_norm_out.weight


def replace_forward(unet, _):
    unet.conv_act.forward = torch.tanh


def patch_class(unet, undo):
    patch = undo.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(type(unet.conv_act), "forward", lambda _, x: x.tanh())


def hook_all(unet, undo):
    def hook(layer, _, output):
        return -output if layer is unet.conv_norm_out else None

    undo.enter_context(nn.modules.module.register_module_forward_hook(hook))


LIBRARIES_CHANGES = {
    "FreeU": lambda unet, _: unet.enable_freeu(0.5, 0.5, 2, 2),
    "a LoRA": lambda unet, _: add_lora(unet),
    "a processor": other_processor,
    "an attribute": lambda unet, _: setattr(unet.conv_norm_out, "eps", 1.0),
    "the config": lambda unet, _: unet.register_to_config(center_input_sample=True),
    "a layer": replace_layer,
    "a weight's memory": replace_data,
    "a weight's values": lambda unet, _: unet.conv_norm_out.weight.mul_(2),
}
USERS_CODE = {
    "a processor of one's own": lambda unet, _: unet.set_attn_processor(OtherText()),
    "a hook": lambda unet, _: unet.conv_in.register_forward_hook(lambda _, __, out: -out),
    "a hook on all modules": hook_all,
    "a layer's forward": replace_forward,
    "a class's forward": patch_class,
}


@pytest.mark.parametrize("change", LIBRARIES_CHANGES | USERS_CODE)
def test_a_change_after_the_capture_counts_in_that_call_and_the_next(sampling, replays, change):
    with ExitStack() as undo:
        with sampling.steps() as network:
            before = network(-sampling.x, 1)
            (LIBRARIES_CHANGES | USERS_CODE)[change](sampling.unet, undo)
            during = network(-sampling.x, 1)
        replays.clear()
        after, expected = sampling(), sampling.plain()
    assert relative_error(before, expected) > 0.02
    assert max(relative_error(found, expected) for found in (during, after)) < 2e-3
    assert len(replays) == (change in LIBRARIES_CHANGES)


def test_a_graph_follows_a_lora_s_weight_and_its_removal(sampling):
    add_lora(sampling.unet)
    sampling()
    for change in (lambda unet: unet.set_adapters("style", -1), lambda unet: unet.unload_lora()):
        change(sampling.unet)
        assert relative_error(sampling(), sampling.plain()) < 2e-3


def test_one_capture_serves_other_prompts_and_no_other_network(sampling, replays, file):
    sampling()
    sampling.text = sampling.text.map(torch.neg)
    assert relative_error(sampling(), sampling.plain()) < 2e-3
    sampling.unet = copy.copy(sampling.unet)
    sampling()
    assert replays[0] is replays[1] is not replays[2]


def test_a_capture_in_inference_mode_does_not_break_a_plain_call(sampling):
    with torch.inference_mode():
        expected = sampling()
    assert relative_error(sampling(), expected) < 2e-3


def test_autocast_counts_although_the_capture_was_made_without(sampling):
    before = sampling()
    with torch.autocast("cuda", torch.bfloat16):
        found, expected = sampling(), sampling.plain()
    assert 1e-4 < relative_error(found, before) < 0.1
    assert relative_error(found, expected) < 0.02
    assert relative_error(sampling(), before) < 1e-5


def test_a_request_captures_and_draws_noise_while_another_is_capturing(aquarius_run, monkeypatch):
    pipeline = aquarius.AquariusPipeline.from_pretrained(aquarius_run, "dense", device="cuda")
    prompt, capturing, run = pipeline.encode_prompt("a"), threading.Event(), Denoiser.run

    def lingering(denoiser, inputs):
        if torch.cuda.is_current_stream_capturing() and not capturing.is_set():
            capturing.set()
            time.sleep(1)  # for the others to arrive
        return run(denoiser, inputs)

    def draw(scale, seed):
        assert scale > 1 or capturing.wait(60)
        options = {"guidance_scale": scale, "guidance_interval": (0, 999), "output_type": "np"}
        return pipeline(prompt, generator=seed and seeded(seed), **options).images

    monkeypatch.setattr(Denoiser, "run", lingering)
    with ThreadPoolExecutor(3) as pool:
        guided, unguided, unseeded = pool.map(draw, [3, 1, 1], [1, 2, None])
    assert np.abs(guided - draw(3, 1)).max() < 0.02
    assert np.abs(unguided - draw(1, 2)).max() < 0.05
    assert np.isfinite(unseeded).all()
