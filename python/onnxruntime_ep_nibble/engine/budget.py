"""Decides, before a model loads, how much of a GPU the engine keeps for itself. The weights get the rest."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .costs import Costs
from .planning import Limits, Size, Wishes, plan_limits, window_spans

_CACHE_TOKENS = 32768
# A prompt of 4,096 or 8,192 tokens fits in one step with its template, and beside running answers.
_STEP, _LONG_STEP = 4096 + 256, 8192 + 256
_MOST_SEQUENCES, _MOST_BESIDE_HOST = 512, 32
_ROWS, _SAVED_ROWS, _SPARE_STATES = 64, 4, 2
# The caches of a model that fits wholly keep their usual sizes if they then hold this much.
_AMPLE_TOKENS = 8192


class Room(NamedTuple):
    """What one placement of the weights leaves."""

    size: int  # It is negative, by about the excess, if they do not fit.
    costs: Costs


class Budget(NamedTuple):
    reserve: int  # It passes the room if the model cannot run.
    costs: Costs  # That it counts on.
    limits: Limits | None = None  # Of an engine.
    is_tight: bool = False  # If not, the limits are a forecast of those that the free memory gives after the load.


# It gets the room with all weights on the GPU, or where the options put them. It may ask for the most that there is.
Planner = Callable[[Room, Callable[[], Room]], Budget]


class _Rung(NamedTuple):
    sequences: int
    tokens: int
    cache_tokens: int  # The least.


# What is given up, in turn, as the room shrinks. Only the last two are worse than having experts on the host.
_TOLERABLE = _Rung(4, _STEP, 16384), _Rung(2, _STEP, 8192), _Rung(2, 2048, 4096), _Rung(1, 512, 4096)
_DESPERATE = _Rung(1, 256, 1024), _Rung(1, 64, 256)


def for_requests(wishes: Wishes, whole: Room, find_most: Callable[[], Room]) -> Budget:
    """The weights stay on the GPU if that leaves enough to work with. If not, the engine takes only what it needs."""
    fitter = _Fitter(whole.costs, wishes)
    sequences = fitter.sequences(whole.size // 2, _MOST_SEQUENCES)
    cache = min(sequences * whole.costs.context, _CACHE_TOKENS)
    if budget := fitter.ample(whole.size) or fitter.first_fit(_ladder(sequences, _STEP, _TOLERABLE), whole.size, cache):
        return budget
    return _beside_host(wishes, find_most(), whole.size)


def _beside_host(wishes: Wishes, most: Room, whole_size: int) -> Budget:
    """Each byte that this takes sends one of an expert to the host."""
    fitter, share, (size, costs) = _Fitter(most.costs, wishes), most.size // 16, most
    sequences = fitter.sequences(share, _MOST_BESIDE_HOST)
    cache = min(costs.context, _CACHE_TOKENS)
    usual, long = (fitter.budget(_Rung(sequences, tokens, cache)).reserve for tokens in (_STEP, _LONG_STEP))
    # Streamed experts cross the bus once a step, which is worth a 32nd more of them.
    is_long = 32 * (long - usual) <= usual - whole_size and long <= size // 2
    tokens, needed = (_LONG_STEP, long) if is_long else (_STEP, usual)
    # Other programs' memory may change before the load, which must not then be refused.
    size -= size // 64
    if needed > size:
        rungs = _ladder(sequences, tokens, _TOLERABLE + _DESPERATE)
        return fitter.first_fit(rungs, size, cache) or fitter.budget(_DESPERATE[-1])
    # A short context is held several times, if that takes little.
    rung, several = _Rung(sequences, tokens, cache), min(sequences * costs.context, _CACHE_TOKENS)
    return fitter.first_fit([rung], min(needed + share // 2, size), several) or fitter.budget(rung)


def _ladder(sequences: int, tokens: int, lower: tuple[_Rung, ...]) -> Iterator[_Rung]:
    for halvings in range(max((sequences // lower[0].sequences).bit_length(), 1)):
        yield _Rung(sequences >> halvings, tokens, _CACHE_TOKENS)
    for rung in lower:
        yield rung._replace(sequences=min(rung.sequences, sequences))


def for_reading(window: int, tokens: int, others: int, whole: Room, find_most: Callable[[], Room]) -> Budget:
    """For a `SingleSequence`, whose pools double. `others` bytes are left for another model."""

    def budget(costs: Costs) -> Budget:
        layout, step = costs.layout, min(tokens, window)
        blocks = -(-window // layout.block_size) * (2 if step < window else 1)
        pools = costs.pool_bytes([blocks] * len(layout.caches) + [1] * (layout.state_bytes is not None), is_fixed=False)
        growth = blocks * max((size for pool in costs.tensors[: len(layout.caches)] for size in pool), default=0)
        return Budget(others + pools + growth + costs.step_bytes(step, 1, step), costs)

    return first if (first := budget(whole.costs)).reserve <= whole.size else budget(find_most().costs)


@dataclass
class _Fitter:
    """The wishes for `batch_tokens` and `cache_tokens` stand in every rung. That for `max_batch` is only a most."""

    costs: Costs
    wishes: Wishes

    def ample(self, room: int) -> Budget | None:
        costs, wishes = self.costs, self.wishes
        limits = plan_limits(costs.layout, wishes, costs.context, max(room, 0), on_gpu=True)
        reserve = costs.engine_bytes(limits, is_fixed=False)
        is_enough = wishes.cache_tokens or limits.length >= min(costs.context, _AMPLE_TOKENS)
        return Budget(reserve, costs, limits) if is_enough and reserve <= room else None

    def sequences(self, share: int, most: int) -> int:
        """As many as that share of the memory has windows, states and logits for."""
        costs, layout = self.costs, self.costs.layout
        windows = zip(window_spans(layout, costs.context), layout.caches[1:], strict=True)
        each = sum(span * caches.block_bytes for span, caches in windows) + (layout.state_bytes or 0)
        each += costs.penalty_bytes(most) // most + costs.vocabulary * costs.logit_bytes
        # Beyond a few, they get half of the share. The rows of penalties come in powers of two.
        many = 1 << max(share // 2 // each, 1).bit_length() - 1
        return self.wishes.max_batch or min(max(many, min(share // each, 4), 2), most)

    def first_fit(self, rungs: Iterable[_Rung], room: int, cache_tokens: int) -> Budget | None:
        """With the largest cache, of up to `cache_tokens`, that the rung allows."""
        block = self.costs.layout.block_size
        for rung in rungs:
            sizes = range(min(rung.cache_tokens, cache_tokens, self.costs.context), cache_tokens + 1, block)
            tried = [rung._replace(cache_tokens=size) for size in sizes]
            if fitting := bisect_right(tried, room, key=lambda each: self.budget(each).reserve):
                return self.budget(tried[fitting - 1])
        return None

    def budget(self, rung: _Rung) -> Budget:
        limits = self._limits(rung)
        reserve = self.costs.engine_bytes(limits, is_fixed=True) + self.costs.penalty_bytes(limits.sequences)
        return Budget(reserve, self.costs, limits, is_tight=True)

    def _limits(self, rung: _Rung) -> Limits:
        """The pools get their whole size at once. The prefix cache keeps its windows in the blocks of a long step."""
        layout, context, wishes = self.costs.layout, self.costs.context, self.wishes
        block = layout.block_size
        blocks = -(-(wishes.cache_tokens or rung.cache_tokens) // block)
        tokens = min(wishes.batch_tokens or rung.tokens, blocks * block)
        sequences = min(rung.sequences, tokens, blocks) if layout.is_packed else 1
        windows = (sequences * span + tokens // block + 2 for span in window_spans(layout, context))
        sizes = [blocks + 1, *(min(size, blocks + 1) for size in windows)]
        if layout.state_bytes is not None:
            sizes.append(sequences + (_SPARE_STATES if layout.is_packed else 1))
        pools, rows = tuple(Size(size, size) for size in sizes), min(max(sequences, _ROWS), tokens)
        length = min(context, blocks * block)
        return Limits(sequences, tokens, rows, None, _SAVED_ROWS, length, pools, wishes.prefix_cache)
