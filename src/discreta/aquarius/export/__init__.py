"""A model for other runtimes: ONNX graphs, the sampler as a table, and a script or page to draw.

It imports `pipeline` and all below it, and needs the extra `onnx`.
"""
