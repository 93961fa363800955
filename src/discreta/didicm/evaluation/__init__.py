"""How good a classifier is: metrics, plots and the report."""
