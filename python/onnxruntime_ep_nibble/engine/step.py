"""What the scheduler asks of a runner."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onnxruntime import InferenceSession

from nibble_models.folder import Folder

from .memory import Buffer, Place

NONE = -1  # For a block or a state.


class Caches(NamedTuple):
    """Those of all layers with one window. A block's number stands for the same block in each."""

    window: int | None  # The positions that a token sees, its own included. None is for all.
    block_bytes: int


@dataclass(frozen=True)
class Layout:
    """The memory of a model's sequences. Its pools are numbered: first the caches, and last the states."""

    block_size: int
    caches: tuple[Caches, ...]  # The first has no window. It is there even if no layer uses it.
    state_bytes: int | None  # Of what a sequence carries that cannot be cut back. None if there is no such thing.
    is_packed: bool = True  # If not, sequences run one by one, and a state is all of a sequence's memory.
    scores_every_row: bool = True  # If not, a part can have logits only for its last token.


class Part(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # The position of the first.
    rows: int  # So many of the last tokens get logits. It may be 0.
    tables: "Sequence[array[int]]"  # For each of the caches, the blocks from position 0 on. NONE is behind a window.
    source: int  # The state to go on from, which stays as it is unless it is the target. NONE is that of no tokens.
    target: int  # The state to write, which is no other part's source or target.


class Runner(Protocol):
    """Runs steps. All calls take effect in their order, and in order with the sampler's."""

    session: InferenceSession
    folder: Folder
    place: Place
    layout: Layout
    runs_ahead: bool  # Whether the calls only queue their work, and the sampler can write to `tokens`.
    tokens: Buffer  # int32: those of all parts, one after another.
    logits: Buffer  # [rows, vocabulary]. A step writes those of its parts, one after another, from row 0.

    def allocate(self, tokens: int, sequences: int, rows: int, spare_rows: int) -> None:
        """Once, with the most of a step. The spare rows follow the others in `logits`, and no step writes them."""

    def grow(self, pool: int, capacity: int) -> bool:
        """Keeps the contents. False, with the pool still usable, if there is no memory for it."""

    def copy_block(self, pool: int, source: int, target: int) -> None: ...

    def prepare(self, parts: Sequence[Part]) -> None:
        """Writes a step's inputs. The sampler may then replace some of `tokens`."""

    def run(self) -> None: ...
