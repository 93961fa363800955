"""`convert`: from a pretrained model to a ternary run, in stages that each resume.

It stands on `run`, which does the training.
"""
