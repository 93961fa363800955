"""Step distillation: one step of a student is to land where several of a teacher's do.

The student draws a picture from noise in its few steps. From each point on its way, the teacher
goes on with guidance as far as the student's next point should be. So the student learns at the
very inputs that it will meet, with its own errors in them, and needs no images.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from discreta.aquarius.diffusion.guidance import Guidance, guided_network
from discreta.aquarius.diffusion.process import CLEAN, Level, Process
from discreta.aquarius.diffusion.samplers import Denoise, ddim, dpmpp_2m
from discreta.aquarius.networks.conditioning import Conditioning


@dataclass(frozen=True)
class Teacher:
    unet: nn.Module
    process: Process
    guidance: Guidance
    steps: int
    """For a whole picture."""

    def goals(self, points: list[Tensor], text: Conditioning, empty: Conditioning) -> list[Tensor]:
        """Return for each point of a student the x0 whose DDIM step ends where the teacher does."""
        stride = -(-self.steps // len(points))
        timesteps = self.process.timesteps(stride * len(points), trailing=True)
        levels = [*map(self.process.level, timesteps), CLEAN]
        goals = []
        with guided_network(self.unet, self.guidance, timesteps, points[0], (text, empty)) as unet:
            for start, x in zip(range(0, len(timesteps), stride), points, strict=True):
                leg = levels[start : start + stride + 1]

                def denoise(x: Tensor, step: int, start: int = start) -> Tensor:
                    return self.process.to_clean(x, unet(x, start + step), levels[start + step])

                end = dpmpp_2m(denoise, x, leg, _unchanged, x.clone)
                goals.append(_clean_between(x, end, leg[0], leg[-1]))
        return goals


def student_points(denoise: Denoise, noise: Tensor, levels: list[Level]) -> list[Tensor]:
    """Return the input of each of the student's steps, the noise first."""
    points = [noise]

    def noting(x: Tensor, step: int) -> Tensor:
        points.append(x)
        return x

    ddim(denoise, noise, levels, noting, noise.clone)
    return points


def _clean_between(x: Tensor, end: Tensor, before: Level, after: Level) -> Tensor:
    kept = after.sigma / before.sigma
    return (end - kept * x) / (after.alpha - kept * before.alpha)


def _unchanged(x: Tensor, step: int) -> Tensor:
    return x
