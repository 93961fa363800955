"""The method: the noising process, the samplers, guidance, the UNet, and how samplers call it.

It imports `lowbit` alone, and knows nothing of configs, runs or the terminal.
"""
