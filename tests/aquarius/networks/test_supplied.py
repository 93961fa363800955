import pytest
import torch
from support import relative_error, seeded
from torch import nn

from discreta import DiscretaError, aquarius
from discreta.aquarius import AquariusPipeline


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(12, 64, 1)
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
        self.out = nn.Linear(64, 12)

    def forward(self, x, timesteps, context, mask):
        assert (timesteps.shape, mask.dtype) == (x.shape[:1], torch.bool)
        x.view(len(x), -1)  # which needs the usual layout
        pixels = self.embed(x).flatten(2).mT + timesteps.to(x.dtype)[:, None, None] / 1000
        hidden = nn.functional.pad(~mask, (pixels.shape[1], 0))
        tokens = self.layer(torch.cat([pixels, context], 1), src_key_padding_mask=hidden)
        return self.out(tokens[:, : pixels.shape[1]]).mT.reshape(x.shape)


def draw(pipeline):
    options = {"guidance_interval": (0, 999), "output_type": "latent"}
    return pipeline(["a photo of a 01", "a"], generator=seeded(), **options).images


def around(network, run):
    stock = AquariusPipeline.from_pretrained(run, "dense")
    return AquariusPipeline(network, stock.text_encoder, stock.codec, stock.encoders)


@pytest.fixture(scope="module")
def saved(aquarius_run, tmp_path_factory):
    """The folder of a user's ternary network, and what it drew before it was packed."""
    torch.manual_seed(0)
    pipeline = around(aquarius.make_lowbit(Denoiser()).eval(), aquarius_run)
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("supplied"))
    return folder, draw(pipeline)


@pytest.mark.parametrize("backend", ["dense", "unpack", "int4", "int8", "native"])
def test_a_user_s_network_draws_on_every_backend_and_is_left_as_it_is(saved, backend):
    folder, expected = saved
    network = Denoiser()
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    pipeline = AquariusPipeline.from_pretrained(folder, backend, network=network)
    assert pipeline.unet.backend == backend
    assert relative_error(draw(pipeline), expected) < (
        5e-3 if backend in ("dense", "unpack") else 0.05
    )
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_without_its_network_or_with_another_a_model_is_refused(saved, aquarius_run, cli):
    folder, _ = saved
    with pytest.raises(DiscretaError, match="network=module"):
        AquariusPipeline.from_pretrained(folder)
    for path, network in [(folder, nn.Sequential(nn.Linear(2, 2))), (aquarius_run, Denoiser())]:
        with pytest.raises(DiscretaError, match="does not fit"):
            AquariusPipeline.from_pretrained(path, network=network)
    status, _, error = cli("aquarius", "export", folder, "--out", "onnx")
    assert (status, "own networks" in error) == (2, True)


def test_an_output_that_would_broadcast_is_refused(aquarius_run):
    network = Denoiser()
    network.register_forward_hook(lambda _, __, output: output[:, :1])
    with pytest.raises(
        DiscretaError, match=r"like x, \[4, 12, 4, 4\], and returned \[4, 1, 4, 4\]"
    ):
        draw(around(network, aquarius_run))
