"""Each test writes a device fault into a line of Discreta, and another test must then fail."""

import inspect
import textwrap

import pytest
import simulated_cuda
from gpu import test_aquarius, test_didicm, test_graphs
from gpu.test_aquarius import on_cpu  # noqa: F401
from gpu.test_graphs import file, sampling  # noqa: F401

from discreta.aquarius.diffusion import cuda_graphs
from discreta.aquarius.diffusion.denoiser import Denoiser
from discreta.aquarius.pipeline.text_to_image import AquariusPipeline
from discreta.didicm.networks.didirn import _GroupNorm
from discreta.training.loop import Trainer

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not simulated_cuda.is_installed(), reason="harms a real GPU"),
]
TRAINS = test_didicm.test_it_learns_in_16_bits_and_the_model_says_the_same_on_a_cpu
DRAWS = test_aquarius.test_a_generator_on_the_gpu_repeats_its_picture
REPLAYS = test_graphs.test_one_capture_serves_other_prompts_and_no_other_network
THREADS = test_graphs.test_a_request_captures_and_draws_noise_while_another_is_capturing


@pytest.fixture
def plant(monkeypatch):
    def rewrite(function, right, wrong):
        function = inspect.unwrap(getattr(function, "__func__", function))
        source = textwrap.dedent(inspect.getsource(function))
        assert right in source, "the line has changed, so plant the fault in its new form"
        cells = ", ".join(function.__code__.co_freevars)  # `super()` needs one
        body = textwrap.indent(source.replace(right, wrong), "    ")
        code = compile(f"def outer({cells}):\n{body}", "<planted>", "exec")
        for name in ("outer", function.__name__):
            code = next(c for c in code.co_consts if getattr(c, "co_name", None) == name)
        monkeypatch.setattr(function, "__code__", code)

    return rewrite


@pytest.fixture
def fails(request):
    def run(test, message, **parameters):
        names = inspect.signature(test).parameters.keys() - parameters
        fixtures = {name: request.getfixturevalue(name) for name in names}
        with pytest.raises(Exception, match=message):
            test(**fixtures, **parameters)

    return run


def test_a_batch_left_on_the_cpu(plant, fails):
    plant(Trainer._optimize, "value.to(device, non_blocking=True)", "value")
    fails(TRAINS, "same device")


def test_timesteps_left_on_the_cpu(plant, fails):
    plant(Denoiser.__init__, ", device=adapter.device(network)", "")
    fails(REPLAYS, "same device")


def test_a_result_given_to_numpy_on_the_device(plant, fails):
    plant(AquariusPipeline._decode, ".cpu().numpy()", ".numpy()")
    fails(DRAWS, "to numpy")


def test_noise_drawn_on_the_cpu_with_the_gpu_s_generator(plant, fails):
    wrong = "torch.randn(shape, generator=generator[0])"
    plant(AquariusPipeline._first_latents, "randn_tensor(shape, generator, self.device)", wrong)
    fails(DRAWS, "device type for generator")


def test_float32_weights_in_a_16_bit_norm(plant, fails):
    plant(_GroupNorm.forward, ".to(x.dtype)", "")
    test = test_didicm.test_its_first_losses_are_the_cpu_s
    fails(test, "tensors of one type", recipe="the paper's")


def test_a_kernel_launched_on_another_gpu_than_its_tensors(plant, fails):
    from discreta.aquarius.lowbit.backends import unpack_cuda  # once Triton is the simulated one

    kernel = inspect.getclosurevars(unpack_cuda._unpack_on_cuda).nonlocals["kernel"]
    plant(kernel, "torch.cuda.device_of(out)", "torch.cuda.device(0)")
    fails(test_aquarius.test_the_second_gpu_draws_at_two_bits, "cannot be accessed from Triton")


def test_a_value_read_during_a_capture(plant, fails):
    plant(Denoiser.run, "inputs.timestep,", "inputs.timestep.item(),")
    fails(REPLAYS, "when stream is capturing")


def test_a_new_input_that_the_graph_never_sees(plant, fails):
    plant(cuda_graphs._Capture.loaded, "held.sample.copy_(now.sample)", "now.sample.clone()")
    fails(REPLAYS, "assert")


def test_two_captures_at_once(plant, fails):
    plant(cuda_graphs._Capture.of, "CAPTURE_LOCK, ", "")
    fails(THREADS, "when stream is capturing|outside graph capture")


def test_a_capture_that_outlives_inference_mode(plant, fails):
    plant(cuda_graphs._key, "torch.is_inference_mode_enabled()", "None")
    fails(test_graphs.test_a_capture_in_inference_mode_does_not_break_a_plain_call, "InferenceMode")


@pytest.mark.parametrize(
    ("method", "check", "change"),
    [
        (cuda_graphs._Capture.serves, "self.state.has_changed()", "FreeU"),
        (cuda_graphs.GraphKeeper.lend, "denoiser.state.has_users_code", "a hook"),
    ],
    ids=["FreeU", "a hook"],
)
def test_a_replay_that_ignores(plant, fails, method, check, change):
    plant(method, check, "False")
    test = test_graphs.test_a_change_after_the_capture_counts_in_that_call_and_the_next
    fails(test, "assert", change=change)
