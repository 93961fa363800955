"""Fitting the Bayes head on features: cross-validation, unequal classes and wrong labels."""
