"""From captioned images to training batches: splits, aspect buckets and the cache."""
