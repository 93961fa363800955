"""A trained model at work: the classifier, batched inference and calibration.

It imports `networks`, `data`, `diffusion` and `config`.
"""
