"""The method: the processes, the samplers, guidance, and how samplers call a network.

It imports `networks` and `lowbit` alone, and knows nothing of configs, runs or the terminal.
"""
