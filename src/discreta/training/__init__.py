"""The one trainer. It is handed a task, and knows nothing of the model in it."""
