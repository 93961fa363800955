"""The method: the noising process, the samplers, the UNet, and the UNet as samplers call it.

It imports `lowbit` alone, and knows nothing of configs, runs or the terminal.
"""
