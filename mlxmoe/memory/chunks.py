"""How many tokens a prefill computes at once, and what memory such a chunk takes."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlxmoe.memory.footprint import Footprint
    from mlxmoe.memory.plan import Plan

CHUNK = 512  # tokens computed at once
LONGEST_CHUNK = 4096
CHUNK_SHARE = 1 / 8  # of a pool's size, for longer chunks: each chunk reads nearly every expert

# On a GPU each chunk is as long as the memory that is free at that moment allows.
GPU_CHUNKS = range(CHUNK, 8192 + 1, CHUNK)
LONGEST_MAPPED_CHUNK = 2048  # a longer one gains little, and takes longer to cancel
# Tokens in each call of the model, for a reply that must repeat, or a pass whose scores do not fit all at once.
PIECES = (256, 128, 64)
MOST_SCORES = 16 << 30  # bytes of unsliced scores; the product that makes them then stays under 1.5 TFLOP
FREE_SHARE = 1 / 2  # of the room that the key/value caches have not yet taken
LOAN_SHARE = 1 / 2  # of the pool


def longer_chunk(needs: "Footprint", spare: float) -> tuple[int, int]:
    """The longest chunk that these bytes pay for, and what it takes of them."""
    step = CHUNK * max(1, needs.working_per_token)
    steps = max(0, min(int(spare // step), min(needs.longest_chunk, LONGEST_CHUNK) // CHUNK - 1))
    return CHUNK * (1 + steps), steps * step


def pass_bytes(plan: "Plan", tokens: int, position: int, in_pieces: bool = False) -> int:
    """What a pass that ends at `position` takes of the caches' room while it runs."""
    activations = max(0, tokens - plan.chunk) * plan.needs.working_per_token
    return max(0, activations + plan.needs.attention_bytes(tokens, position, in_pieces) - plan.lent_bytes)


def next_chunk(plan: "Plan", position: int, kv_bytes: int, in_pieces: bool = False) -> int:
    """The tokens that a prefill may compute at once after `position`, while open caches take `kv_bytes`."""
    needs = plan.needs
    if not needs.on_gpu:
        return plan.chunk
    free = plan.kv_bytes - kv_bytes
    room = FREE_SHARE * free + (plan.chunk - CHUNK) * needs.working_per_token + plan.lent_bytes

    longest = GPU_CHUNKS[-1] if plan.expert_bytes < needs.experts else LONGEST_MAPPED_CHUNK
    longest = min(longest, needs.longest_in_time)

    def fits(tokens: int) -> bool:
        activations = max(0, tokens - CHUNK) * needs.working_per_token + tokens * needs.kv_per_token
        attention = needs.attention_bytes(tokens, position + tokens, in_pieces)
        scores = attention - needs.expanded_key_bytes * (position + tokens)
        return tokens <= longest and scores <= MOST_SCORES and activations + attention <= room

    if fitting := list(filter(fits, GPU_CHUNKS)):
        return max(fitting)
    # The room to work always has a CHUNK's activations. Scores that do not fit are made a piece at a time.
    return next_chunk(plan, position, kv_bytes, in_pieces=True) if needs.score_bytes and not in_pieces else CHUNK


def needs_pieces(plan: "Plan", tokens: int, position: int, kv_bytes: int) -> bool:
    """Whether a pass that ends at `position`, with caches of `kv_bytes`, has too many scores to make them at once."""
    scores = plan.needs.score_bytes * tokens * position
    if not plan.needs.on_gpu or not scores or tokens <= PIECES[-1]:
        return False
    return scores > MOST_SCORES or pass_bytes(plan, tokens, position) > plan.kv_bytes - kv_bytes


def with_loan(plan: "Plan", position: int, kv_bytes: int, remaining: int, in_pieces: bool = False) -> "Plan":
    """The plan in which the pool pays for longer chunks, if the rest of a prompt would then read less."""
    loan = min(int(plan.expert_bytes * LOAN_SHARE), plan.expert_bytes - plan.needs.smallest_cache)
    if plan.lent_bytes or plan.placement != "streamed" or not plan.needs.on_gpu:
        return plan
    lent = replace(plan, expert_bytes=plan.expert_bytes - loan, lent_bytes=loan)

    def reads(candidate: "Plan") -> int:
        chunks = math.ceil(remaining / next_chunk(candidate, position, kv_bytes, in_pieces))
        return chunks * (candidate.needs.experts - candidate.expert_bytes)

    return lent if reads(lent) + loan < reads(plan) else plan  # what it lends is read again afterwards
