"""A trained model at work: the classifier, batched inference and calibration."""
