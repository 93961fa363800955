"""Diffusion where something is discrete: the label (`didicm`) or the weights (`aquarius`)."""

from discreta.callbacks import Callback, EarlyStopping
from discreta.errors import DiscretaError

__version__ = "0.2.0"
__all__ = ["Callback", "DiscretaError", "EarlyStopping", "__version__"]
