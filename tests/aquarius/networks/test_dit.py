from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import aquarius_config, picture, relative_error, seeded

from discreta import aquarius
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.diffusion.samplers import SAMPLERS
from discreta.aquarius.export.draw import Model
from discreta.aquarius.networks.conditioning import Conditioning
from discreta.aquarius.networks.dit import AquariusDiT
from discreta.aquarius.run.workflow import fit
from discreta.errors import DiscretaError

PROMPT = "a photo of a 01"


def config(run, data, keys):
    return aquarius_config(run, data, {"model.family": "dit", "model.layers_per_block": 1} | keys)


@pytest.fixture(scope="module")
def run(tmp_path_factory, classes):
    keys = {"diffusion.schedule": "flow", "train.steps": 12, "model.patch": 2}
    return aquarius.train(config(tmp_path_factory.mktemp("dit"), classes, keys))


@pytest.fixture(scope="module")
def pipeline(run):
    return aquarius.AquariusPipeline.from_pretrained(run, "dense", dtype=torch.float32)


def draw(pipeline, **options):
    return pipeline(PROMPT, generator=seeded(), output_type="pt", **options).images


@pytest.fixture
def network():
    network = AquariusDiT(4, 16, width=32, depth=2, heads=2, patch=2)
    torch.nn.init.normal_(network.modulation.weight, std=0.3)  # as built, its blocks are shut
    return network


@torch.no_grad()
def test_the_dit_ignores_padding_and_gives_the_same_with_its_text_and_time_computed_ahead(network):
    x = torch.randn(2, 4, 5, 7)
    context = torch.randn(2, 6, 16)
    expected = network(x, torch.tensor([300, 300]), context[:, :4])
    text = Conditioning(context, (torch.arange(6) < 4).expand(2, -1))
    assert relative_error(Denoiser(network, [999, 300], text)(x, 1), expected) < 1e-5
    assert relative_error(network(x, torch.tensor([300, 300]), context), expected) > 1e-2


def test_checkpointing_keeps_the_dit_s_gradients(network):
    inputs = torch.randn(2, 4, 4, 4), torch.tensor([10, 900]), torch.randn(2, 3, 16)
    expected = torch.autograd.grad(network(*inputs).square().sum(), [*network.parameters()])
    network.enable_gradient_checkpointing()
    found = torch.autograd.grad(network(*inputs).square().sum(), [*network.parameters()])
    torch.testing.assert_close(found, expected)


def test_the_blocks_alone_are_ternary_and_the_file_packs_again_as_it_is(run, pipeline):
    tensors = pipeline.unet.file.tensors
    low_bit = {key.removesuffix(".codes") for key in tensors if key.endswith(".codes")}
    assert (len(low_bit), {name.split(".")[0] for name in low_bit}) == (8, {"blocks"})
    aquarius.save_packed(aquarius.load_packed(run, "unpack"), "again")
    again = aquarius.load_packed("again", "dense")
    assert isinstance(again, AquariusDiT)
    torch.testing.assert_close(again.file.tensors, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("solver", SAMPLERS)
def test_each_solver_draws_at_any_size_and_redraws_a_picture(pipeline, solver):
    assert draw(pipeline, height=6, width=14, solver=solver).shape == (1, 3, 6, 14)
    options = {"image": picture(0), "solver": solver, "num_inference_steps": 10}
    original = torch.tensor(np.array(picture(0))).permute(2, 0, 1) / 255
    near, far = (draw(pipeline, strength=strength, **options) for strength in (0.1, 1))
    assert relative_error(near[0], original) < relative_error(far[0], original)


@pytest.mark.parametrize("backend", ["native", "int4", "int8", "unpack"])
def test_every_backend_draws_dense_s_picture(run, pipeline, backend):
    other = aquarius.AquariusPipeline.from_pretrained(run, backend, dtype=torch.float32)
    assert relative_error(draw(other), draw(pipeline)) < 0.02


def test_the_dit_exports_whole_and_draws_dense_s_picture(run, pipeline, cli):
    status, _, error = cli("aquarius", "export", run, "--out", "onnx", "--height=6", "--steps=3")
    assert status == 0, error
    noise = partial(torch.randn, generator=seeded())
    found = Model(Path("onnx")).draw(PROMPT, lambda shape: noise(shape).numpy())
    (expected,) = draw(pipeline, height=6, width=8, num_inference_steps=3)
    assert found == pytest.approx(expected.permute(1, 2, 0).numpy(), abs=1e-3)


def test_the_dit_and_the_flow_each_train_without_the_other(classes):
    dit = config("dit", classes, {"train.steps": 2})
    flow = aquarius_config("flow", classes, {"diffusion.schedule": "flow", "train.steps": 2})
    found = []
    for own in (dit, flow):
        pipeline = aquarius.AquariusPipeline.from_pretrained(fit(own)[0], "dense")
        assert draw(pipeline).isfinite().all()
        found.append((isinstance(pipeline.unet, AquariusDiT), type(pipeline.scheduler).__name__))
    assert found == [(True, "DDIMScheduler"), (False, "FlowMatchEulerDiscreteScheduler")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.patch": 2}, "model.patch"),
        ({"diffusion.schedule": "flow", "diffusion.prediction": "epsilon"}, "epsilon"),
        ({"diffusion.schedule": "flow", "diffusion.betas": [0.1, 0.2]}, "betas"),
    ],
)
def test_a_key_that_the_family_or_the_process_would_ignore_is_refused(keys, message):
    with pytest.raises(DiscretaError, match=message):
        aquarius.Config().updated(keys)
