"""Turns files into a `Checkpoint`, an index of tensors."""
