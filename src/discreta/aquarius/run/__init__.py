"""A training run: its plan, its task for the trainer, and the workflow that joins them."""
