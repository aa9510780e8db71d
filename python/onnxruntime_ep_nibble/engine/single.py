"""Reads one sequence on a runner of its own, with no scheduler."""

from array import array
from collections.abc import Sequence

from nibble_models.errors import ModelError

from .step import NONE, Part, Runner


class SingleSequence:
    def __init__(self, runner: Runner, most_tokens: int, most_rows: int) -> None:
        """Those are the most of one `read`."""
        runner.allocate(most_tokens, 1, most_rows, 0)
        self.runner, self._blocks = runner, 0
        self.length = 0  # Set it to 0 to begin another sequence.
        if runner.layout.state_bytes is not None:
            self._grow(len(runner.layout.caches), 1)

    def read(self, tokens: Sequence[int], rows: int = 1) -> None:
        """Appends `tokens`. The first rows of the runner's logits then follow each of the last `rows` of them."""
        layout, end = self.runner.layout, self.length + len(tokens)
        blocks = -(-end // layout.block_size)
        if blocks > self._blocks:
            self._blocks = max(blocks, 2 * self._blocks)
            for pool in range(len(layout.caches)):
                self._grow(pool, self._blocks)
        tables = [array("i", range(blocks))] * len(layout.caches)
        state = NONE if layout.state_bytes is None else 0
        self.runner.prepare([Part(tokens, self.length, rows, tables, state if self.length else NONE, state)])
        self.runner.run()
        self.length = end

    def _grow(self, pool: int, capacity: int) -> None:
        if not self.runner.grow(pool, capacity):
            raise ModelError(f"out of memory for a sequence of more than {self.length} tokens")
