"""Training: the task for the trainer, the workflow of one run, and studies of many."""
