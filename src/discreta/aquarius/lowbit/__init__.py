"""Ternary and binary weights for any module: training, calibration, the file and the backends.

It needs torch and safetensors alone, and knows no diffusion model, config, run or terminal.
"""
