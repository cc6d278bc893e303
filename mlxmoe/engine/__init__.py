"""Schedules sequences, runs them through the model, and samples."""
