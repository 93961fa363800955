"""How good a model's pictures are: judges, metrics and the report.

It imports anything but `run` and `commands`.
"""
