"""Records what MLX code does for one token, and turns that into a program for the C kernels."""
