from contextlib import nullcontext

import pytest
import torch
from support import DEVICES, TINY_UNET, relative_error

from discreta import aquarius
from discreta.aquarius.diffusion.cuda_graphs import GraphKeeper
from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.networks.conditioning import Conditioning


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["unpack", "int4", "dense"])
@torch.no_grad()
def test_the_denoiser_is_the_plain_call_across_prompts_sizes_and_batches(device, backend):
    aquarius.save_packed(aquarius.build_unet(**TINY_UNET), "unet")
    unet = aquarius.load_packed("unet", backend, device, torch.float32 if device == "cpu" else None)
    graphs = GraphKeeper()
    for batch, side, steps in [(2, 8, 3), (2, 8, 2), (1, 8, 2), (1, 5, 2), (2, 8, 2)]:
        x, context = torch.randn(batch, 4, side, 8).to(device), torch.randn(batch, 5, 32).to(device)
        mask = (torch.arange(5) < torch.randint(1, 6, (batch, 1))).to(device)
        timesteps = Ddpm().timesteps(steps)
        eager = Denoiser(unet, timesteps, Conditioning(context, mask))
        with graphs.lend(eager, x) if x.is_cuda else nullcontext(eager) as denoiser:
            for step, t in enumerate(timesteps):
                x = torch.randn_like(x)
                expected = unet(x, t, context, encoder_attention_mask=mask).sample
                assert relative_error(denoiser(x, step), expected) < (0.03 if x.is_cuda else 1e-4)


@pytest.mark.parametrize(
    "keywords",
    [
        {"act_fn": "relu"},
        {"time_embedding_act_fn": "mish"},
        {"resnet_time_scale_shift": "scale_shift"},
        {"time_embedding_type": "fourier"},
        {"encoder_hid_dim": 32},
        {"addition_embed_type": "text", "addition_embed_type_num_heads": 2},
    ],
    ids=str,
)
@torch.no_grad()
def test_the_denoiser_follows_the_unet_s_config_and_leaves_its_layers_in_place(keywords):
    unet = aquarius.build_unet(**TINY_UNET, **keywords).eval()
    x, context, layers = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 32), list(unet.modules())
    expected, during = unet(x, 300, context).sample, []
    denoiser = Denoiser(unet, [999, 300], Conditioning(context))
    unet.conv_out.register_forward_hook(lambda *_: during.append(list(unet.modules())))
    assert relative_error(denoiser(x, 1), expected) < 1e-4
    assert during == [layers]


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@torch.no_grad()
def test_a_graph_on_the_second_gpu_replays_after_one_on_the_first():
    for device in ("cuda:0", "cuda:1"):
        unet = aquarius.build_unet(**TINY_UNET).to(device).eval()
        x, context = torch.randn(1, 4, 8, 8).to(device), torch.randn(1, 5, 32).to(device)
        eager = Denoiser(unet, [999, 300], Conditioning(context))
        with GraphKeeper().lend(eager, x) as replay:
            assert relative_error(replay(-x, 1), eager(-x, 1)) < 1e-2
