"""From prompts to images: the pipeline, what it can be called with, and how it takes its steps."""
