"""How good a classifier is: metrics, plots and the report.

It imports anything but `run` and `commands`.
"""
