"""How good a model's pictures are: judges, metrics and the report."""
