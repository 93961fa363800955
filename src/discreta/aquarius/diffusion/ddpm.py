"""The process of DDPM."""

from discreta.aquarius.diffusion.process import USUAL_BETAS, Process

Ddpm = Process
__all__ = ["USUAL_BETAS", "Ddpm"]
