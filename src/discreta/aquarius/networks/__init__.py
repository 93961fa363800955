"""The denoisers: an adapter for each family of networks."""
