from types import SimpleNamespace

import pytest
import torch
from support import relative_error

from discreta.aquarius.diffusion import guidance
from discreta.aquarius.diffusion.ddpm import Ddpm
from discreta.aquarius.diffusion.distillation import Teacher, student_points
from discreta.aquarius.diffusion.process import CLEAN
from discreta.aquarius.diffusion.samplers import ddim
from discreta.aquarius.networks.conditioning import Conditioning

DEVIATION, PROCESS = 0.4, Ddpm()


def exact_denoiser(network, timesteps, text, state):
    """That of a Gaussian whose mean is the prompt."""

    def denoise(x, step):
        alpha, sigma = PROCESS.level(timesteps[step])
        gain = alpha * DEVIATION**2 / ((alpha * DEVIATION) ** 2 + sigma**2)
        return text.context + gain * (x - alpha * text.context)

    denoise.is_outdated = lambda: False
    return denoise


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_student_that_meets_its_goals_draws_the_guided_teacher_s_picture(steps, monkeypatch):
    monkeypatch.setattr(guidance, "Denoiser", exact_denoiser)
    teacher = Teacher(SimpleNamespace(), PROCESS, guidance.Guidance(3), steps=200)
    noise, means = torch.randn(2, 50, 1, dtype=torch.float64)
    levels = [*map(PROCESS.level, PROCESS.timesteps(steps, trailing=True)), CLEAN]

    def perfect(x, step):
        return teacher.goals([x] * steps, Conditioning(means), Conditioning(0 * means))[step]

    picture = ddim(perfect, noise, levels, lambda x, _: x, None)
    assert relative_error(picture, 3 * means + DEVIATION * noise) < 0.005
    points = student_points(perfect, noise, levels[:-1])
    assert len(points) == steps
    torch.testing.assert_close(perfect(points[-1], steps - 1), picture)
