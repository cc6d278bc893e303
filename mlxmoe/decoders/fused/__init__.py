"""The fused decode step: a model's recording, replayed on Metal as generated kernels between MLX's own products."""
