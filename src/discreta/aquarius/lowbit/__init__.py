"""Ternary and binary weights: the quantizer, the layers that train with it, and packing.

It imports no other part of Aquarius.
"""
