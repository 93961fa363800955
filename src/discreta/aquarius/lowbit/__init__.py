"""Ternary and binary weights for any module: training, calibration, the file and the backends.

It needs only torch, safetensors and greenlet, and knows no diffusion model, config or run.
"""
