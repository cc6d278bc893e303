"""An HTTP server for OpenAI's and Anthropic's APIs. docs/serve.md describes it.

A request is admitted by `service`, and handled by `exchange`. Each protocol is a `Job`: `chat`, `completions`,
`responses` and `anthropic`. `host` has the model in memory, and `served` runs replies on it with
`astream_generate`. `choice` has what the protocols say of a reply besides its chunks.
"""
