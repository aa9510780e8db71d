"""Drives a runner with seeded steps of several sequences, in place of the scheduler."""

import random
from array import array
from dataclasses import dataclass, field

import numpy as np

from onnxruntime_ep_nibble.engine.step import NONE, Part

MOST_TOKENS = 80


@dataclass
class Sequence:
    tokens: list
    tables: list
    length: int = 0
    state: int = NONE
    logits: dict = field(default_factory=dict)  # By position.


class Mixer:
    """Blocks come in any order, pools grow on the way, states change slots, and window blocks are used again."""

    def __init__(self, runner, prompts, seed=0):
        self.runner, self.layout, self._random = runner, runner.layout, random.Random(seed)
        runner.allocate(MOST_TOKENS, len(prompts) + 1, MOST_TOKENS, 1)
        self.sequences = [Sequence(tokens, [array("i") for _ in self.layout.caches]) for tokens in prompts]
        self._states = len(self.layout.caches)
        self._free, self._capacities = [[] for _ in range(self._states + 1)], [0] * (self._states + 1)

    def _take(self, pool):
        if not self._free[pool]:
            self._free[pool] += range(self._capacities[pool], self._capacities[pool] + 3)
            self._capacities[pool] += 3
            assert self.runner.grow(pool, self._capacities[pool]), "a small pool must grow"
        return self._free[pool].pop(self._random.randrange(len(self._free[pool])))

    def _copy(self, pool, source):
        if source == NONE:
            return NONE
        self.runner.copy_block(pool, source, target := self._take(pool))
        return target

    def fork(self, sequence):
        tables = [array("i", [self._copy(pool, x) for x in table]) for pool, table in enumerate(sequence.tables)]
        state = self._copy(self._states, sequence.state)
        self.sequences.append(Sequence(sequence.tokens, tables, sequence.length, state))

    def _part(self, sequence, count):
        size, start = self.layout.block_size, sequence.length
        for pool, (table, caches) in enumerate(zip(sequence.tables, self.layout.caches, strict=True)):
            for column in range(max(start - caches.window + 1, 0) // size if caches.window else 0):
                self._free[pool] += [table[column]] * (table[column] != NONE)
                table[column] = NONE
            while len(table) * size < start + count:
                table.append(self._take(pool))
        source = sequence.state
        if self.layout.state_bytes is not None and (source == NONE or self._random.random() < 0.3):
            sequence.state = self._take(self._states)
        rows = self._random.choice([0, 1, 1, 1, count if self.layout.scores_every_row else 1])
        return Part(sequence.tokens[start : start + count], start, rows, sequence.tables, source, sequence.state)

    def step(self, sizes):
        """Each sequence may sit it out, or reads one of `sizes` tokens."""
        chosen, room = [], MOST_TOKENS
        for sequence in self._random.sample(self.sequences, len(self.sequences)):
            count = min(self._random.choice(sizes), room, len(sequence.tokens) - sequence.length)
            if count and (not chosen or self._random.random() < 0.8):
                chosen.append((sequence, count))
                room -= count
        chosen.sort(key=lambda entry: entry[1] > 1)
        parts = [self._part(*entry) for entry in chosen]
        self.runner.prepare(parts)
        self.runner.run()
        rows = iter(self.runner.logits.read().astype(np.float32))
        for (sequence, count), part in zip(chosen, parts, strict=True):
            sequence.length += count
            sequence.logits |= {at: next(rows) for at in range(sequence.length - part.rows, sequence.length)}
            self._free[self._states] += [part.source] * (part.source not in (NONE, part.target))

    def run(self, chunks=(1, 1, 2, 7, 13, 37, 70)):
        """To the end of every sequence. The first is forked on the way."""
        count = 0
        while any(sequence.length < len(sequence.tokens) for sequence in self.sequences):
            self.step([1] if count % 3 == 1 else chunks)
            count += 1
            if count == 3:
                self.fork(self.sequences[0])
        return self.sequences


def row_errors(sequence, expected, columns=slice(None)):
    found, expected = np.array([*sequence.logits.values()])[:, columns], expected[list(sequence.logits)]
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
