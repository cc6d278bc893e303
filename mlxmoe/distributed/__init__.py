"""Spreads a model's experts over the processes that `mlx.launch` starts. docs/distributed.md describes it."""
