"""Rounds the counts of cached tokens down to whole messages, before a caller sees them.

Callers share the prefix cache, so an exact count would tell whether a guess at the next token of another's prompt was
right. A count in blocks would too, to a caller who can pad that prompt until a block ends at the token. A message's
end cannot be moved into its text, so only a guess at the whole message is ever confirmed.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.kv.snapshots import INTERVAL
from mlxmoe.stats import Stats

MARKER_OPENINGS = ("<|", "<\uff5c")  # some tokenizers do not call their role markers special


def message_markers(tokenizer: TokenizerWrapper) -> frozenset[int]:
    """The tokens that templates put around messages. Added tokens that are ordinary text, such as indents, are not."""
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(number for number, token in added if token.special or token.content.startswith(MARKER_OPENINGS))


def in_whole_messages(stats: Stats, prompt: Sequence[int], markers: Collection[int]) -> Stats:
    """A reply's `Stats`, with every count of reused tokens ending at one of the prompt's markers."""

    def rounded(count: int) -> int:
        return next((end for end in range(count, 0, -1) if prompt[end - 1] in markers), 0)

    # Sliding and recurrent layers resume from a checkpoint, whose place shows where an earlier prompt parted.
    # So the match is counted instead, unless checkpoints were evicted and much more than usual was computed again.
    cached = rounded(min(stats.matched_tokens, stats.cached_tokens + INTERVAL))
    from_disk = 0
    if stats.disk_cached_tokens:
        from_memory = rounded(stats.cached_tokens - stats.disk_cached_tokens)
        from_disk = max(0, cached - from_memory)
    return replace(stats, matched_tokens=cached, cached_tokens=cached, disk_cached_tokens=from_disk)
