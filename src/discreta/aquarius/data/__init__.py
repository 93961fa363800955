"""From captioned images to training batches: splits, aspect buckets and the cache.

It imports `encoders`, `config` and `diffusion`.
"""
