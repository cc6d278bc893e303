"""Writes checkpoints out again: recipes, and converted copies."""
