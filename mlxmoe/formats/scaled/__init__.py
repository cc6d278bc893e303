"""Reads the makers' quantized releases (FP8, NVFP4, compressed-tensors), in which a weight is codes and scales.

A family's `sanitize` is shown a plain 16-bit weight in place of each, which lies in an imaginary file. Where the
results lie in those files tells which rows of which weights make up each of the model's matrices.
"""
