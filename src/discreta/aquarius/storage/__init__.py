"""Models on disk: the packed file, the model that runs from it, and the original project's file."""
