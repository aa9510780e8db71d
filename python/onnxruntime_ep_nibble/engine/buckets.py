"""The sizes that a GPU's steps are padded to. Steps of the same sizes have one plan, and replay one CUDA graph."""

from typing import NamedTuple

_LEAST_WIDTH = 8


class Sizes(NamedTuple):
    tokens: int
    sequences: int
    rows: int


def padded(step: Sizes, most: Sizes, is_split: bool = False) -> Sizes:
    """Tokens and sequences are as many only in a step that has one token for each sequence.

    With experts on the host, a token of padding costs the CPU as much as any other. So up to 32 there is none.
    """
    tokens, sequences, rows = step
    if tokens == sequences:
        batch = min(_fine(sequences, 16 if is_split else 8), most.sequences, most.tokens)
        return Sizes(batch, batch, min(_fine(rows, 8), most.rows))
    tokens = min(_multiple(_fine(tokens, 16), 1 if is_split else 16), most.tokens)
    batch = min(_coarse(sequences), most.sequences, tokens - 1)
    return Sizes(tokens, batch, min(_coarse(rows), most.rows))


def table_width(blocks: int) -> int:
    return max(_power_of_two(blocks), _LEAST_WIDTH)


def _fine(count: int, per_doubling: int) -> int:
    return _multiple(count, max(_power_of_two(count) // (2 * per_doubling), 1))


def _coarse(count: int) -> int:
    return min(_power_of_two(count), _multiple(count, 32))


def _multiple(count: int, step: int) -> int:
    return -(-count // step) * step


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
