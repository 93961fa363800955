"""The frozen models around the denoiser: their sources, the text encoder and the image codec."""
