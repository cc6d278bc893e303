"""Finds, names, downloads, lists and removes models."""
