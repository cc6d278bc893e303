"""Runs a pass through a model: by the layers of its library, or by replaying their recording."""
