"""Fitting the Bayes head on features: cross-validation, unequal classes and wrong labels.

It imports `diffusion` alone, and knows nothing of images, configs or runs.
"""
