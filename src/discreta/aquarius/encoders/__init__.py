"""The frozen models around the UNet: where they come from, the text encoder and the image codec.

It imports `config` alone.
"""
