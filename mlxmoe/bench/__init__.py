"""Measures speed, memory and perplexity. docs/benchmarking.md gives the method."""
