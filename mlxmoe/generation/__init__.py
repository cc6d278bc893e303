"""Joins text to the engine, which knows only tokens.

`client` checks and tokenizes a request, hands it to the engine, and streams the result to a thread or to asyncio.
`reply` turns the engine's tokens into chunks.
"""
