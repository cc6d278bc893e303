"""Turns a checkpoint into a model: what it will need, and building it."""
