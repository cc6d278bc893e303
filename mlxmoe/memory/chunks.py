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
GPU_CHUNKS = (64, 128, 256, *range(CHUNK, 8192 + 1, CHUNK))
LONGEST_MAPPED_CHUNK = 2048  # a longer one gains little, and takes longer to cancel
PIECES = (256, 128, GPU_CHUNKS[0])  # tokens in each call of the model, in the prefill of a reply that must repeat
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

    def fits(tokens: int) -> bool:
        activations = max(0, tokens - CHUNK) * needs.working_per_token + tokens * needs.kv_per_token
        is_allowed = tokens <= LONGEST_MAPPED_CHUNK or plan.expert_bytes < needs.experts
        return is_allowed and activations + needs.attention_bytes(tokens, position + tokens, in_pieces) <= room

    return max(filter(fits, GPU_CHUNKS), default=GPU_CHUNKS[0])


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
