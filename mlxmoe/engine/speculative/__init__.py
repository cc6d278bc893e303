"""Speculative decoding: guess a reply's next tokens, and check them all in one pass.

The engine talks only to `speculator`. That asks a `Drafter` (`interface`) for guesses, keeps as many as `costs` says
will pay, and has `verification` check them. `prompt_lookup` is the drafter that needs no weights.
"""
