"""The method: the processes, the samplers, guidance, and how samplers call a network."""
