"""Diffusion where something is discrete: the label (`didicm`) or the weights (`aquarius`)."""

from discreta.errors import DiscretaError

__version__ = "0.2.0"
__all__ = ["DiscretaError", "__version__"]
