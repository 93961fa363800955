"""Models on disk: the packed file, the model that runs from it, and the original project's file.

It imports `encoders`, `config` and the method's folders.
"""
