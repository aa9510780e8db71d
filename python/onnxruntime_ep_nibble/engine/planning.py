"""Shares out a device's memory among the pools, and sets the limits of a step."""

from dataclasses import dataclass
from typing import NamedTuple

from nibble_models.errors import PromptError
from nibble_models.sampling import require_integer

from .step import Layout

_GIB = 1 << 30
_MAX_BATCH, _MAX_BATCH_TOKENS = 1024, 32768
# Each has a row of logits, which is the size of the vocabulary.
_SCORED_PER_STEP = 256
# The prompts whose last logits are kept.
_SAVED_ROWS = 16


@dataclass(frozen=True)
class Wishes:
    """docs/python.md describes the first four."""

    max_batch: int | None = None
    batch_tokens: int | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = True
    is_server: bool = False  # It keeps more for the prefix cache, and on a GPU takes all of its share at the start.

    def __post_init__(self) -> None:
        for name, most in (("max_batch", _MAX_BATCH), ("batch_tokens", _MAX_BATCH_TOKENS), ("cache_tokens", 1 << 30)):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), 1, most)
        if not isinstance(self.prefix_cache, bool):
            raise PromptError(f"prefix_cache must be True or False, and is {self.prefix_cache!r}")


class Size(NamedTuple):
    """Of a pool. It passes the first only when running requests need that."""

    first: int
    limit: int


@dataclass(frozen=True)
class Limits:
    sequences: int  # This and the next two are of a step.
    tokens: int
    rows: int
    # If there is one, a prompt is read in chunks of this size whatever shares its steps, and so gets the same bits.
    chunk: int | None
    saved_rows: int
    length: int  # Of a sequence.
    pools: tuple[Size, ...]
    prefix_cache: bool
    streamed: int | None = None  # From so many tokens on, a step copies the host's experts to the GPU.


def window_spans(layout: Layout, context: int) -> list[int]:
    """The most blocks that one token sees, in each pool of windows."""
    return [-(-min(caches.window or context, context) // layout.block_size) + 1 for caches in layout.caches[1:]]


def plan_limits(layout: Layout, wishes: Wishes, context: int, free_bytes: int, on_gpu: bool) -> Limits:
    """A sequence's windows and state have fixed sizes, and get at most half of the memory. Full caches get the rest."""
    # A step's working memory comes on top.
    budget = max(free_bytes * 9 // 10 - 2 * _GIB, free_bytes // 2) if on_gpu else free_bytes // 2
    block, (full, *windows) = layout.block_size, layout.caches
    batch = wishes.max_batch or (512 if on_gpu else 32)
    tokens = wishes.batch_tokens or (4096 if on_gpu else 512 + batch)
    spans = window_spans(layout, context)
    each = (layout.state_bytes or 0) + sum(span * c.block_bytes for span, c in zip(spans, windows, strict=True))
    sequences = max(min(batch, tokens, budget * 2 // 5 // max(each, 1)), 1)

    # Besides those of running sequences, the pools hold windows and states for the prefix cache.
    spare = max(sequences // 4, 8) if layout.is_packed else 3
    kept = spare if wishes.is_server else 3
    step = tokens // block + 2
    fixed = [Size(kept * span + step, (sequences + spare) * span + step) for span in spans]
    left = budget - sum(size.limit * caches.block_bytes for size, caches in zip(fixed, windows, strict=True))
    left -= (sequences + spare) * (layout.state_bytes or 0)
    blocks = min(max(left, budget // 4) // max(full.block_bytes, 1), sequences * -(-context // block))
    first = min((32768 if wishes.is_server else 8192 if on_gpu else 4096) // block, _GIB // max(full.block_bytes, 1))
    if wishes.cache_tokens:
        first = blocks = -(-wishes.cache_tokens // block)
    blocks = max(blocks, 1)

    # A sequence that starts in the middle of a cached block needs that one too, to copy it.
    pools = [Size(first + 1, blocks + 1), *(Size(size.first, min(size.limit, blocks + 1)) for size in fixed)]
    if layout.state_bytes is not None:
        pools.append(Size(spare + 1 if wishes.is_server else min(spare + 1, 8), sequences + spare))
    pools = [Size(limit if wishes.is_server and on_gpu else min(first, limit), limit) for first, limit in pools]
    rows = min(max(sequences, _SCORED_PER_STEP), tokens)
    chunk = None if on_gpu else max(tokens - batch, -(-tokens // 2))
    return Limits(
        sequences, tokens, rows, chunk, _SAVED_ROWS, min(context, blocks * block), tuple(pools), wishes.prefix_cache
    )
