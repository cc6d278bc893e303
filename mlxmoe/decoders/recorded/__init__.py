"""Runs a model on the native back end by recording its step for one token, and replaying that in C."""
