"""From prompts to images: the pipeline, what it can be called with, and how it takes its steps.

It imports `storage`, `encoders`, `config` and the method's folders.
"""
