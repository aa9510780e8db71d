"""A model made of hashes, which notices any position or state that is not its sequence's own."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np

from onnxruntime_ep_nibble.engine import core
from onnxruntime_ep_nibble.engine.events import Draw
from onnxruntime_ep_nibble.engine.memory import HOST, Buffer, Place
from onnxruntime_ep_nibble.engine.step import NONE

VOCABULARY, POISON, CONTEXT = 5, 99, 120  # The poison makes its whole chunk NaN.
NAN = -1


def after(digest, token):
    return NAN if digest == NAN or token == POISON else hash((digest, token)) % 2**61


def digests(tokens):
    found = [0]
    for token in tokens:
        found.append(after(found[-1], token))
    return found[1:]


def drawn_from(digest, seed):
    return hash((digest, seed)) % VOCABULARY


class Simulation:
    """A runner and a sampler. A cache's position holds the digest of all tokens up to it, and of those before it."""

    folder, session = SimpleNamespace(context_length=CONTEXT), mock.Mock()

    def __init__(self, layout, runs_ahead, room=None):
        self.layout, self.runs_ahead, self.room = layout, runs_ahead, room
        self.place = Place("cuda") if runs_ahead else HOST
        self.capacities, self.cells, self.states = Counter(), {}, {NONE: 0}
        self.seats, self.steps = 0, []

    def engine(self, wishes, agreed=None):
        with mock.patch.multiple(core, Sampling=lambda *_: self, free_bytes=lambda _: 1 << 30):
            return core.Engine(self, wishes, agreed=agreed)

    def allocate(self, tokens, sequences, rows, spare_rows):
        self.most = tokens, sequences, rows
        self.tokens, self.logits = Buffer(HOST, np.int32, [tokens]), Buffer(HOST, np.int64, [rows + spare_rows, 1])

    def grow(self, pool, capacity):
        assert capacity > self.capacities[pool]
        if self.room is not None and capacity > self.room:
            return False
        self.capacities[pool] = capacity
        return True

    def copy_block(self, pool, source, target):
        assert 0 <= min(source, target) < max(source, target) < self.capacities[pool]
        for row in range(self.layout.block_size):
            self.cells[pool, target, row] = self.cells.get((pool, source, row))

    def prepare(self, parts):
        self.parts = [part._replace(tables=[list(table) for table in part.tables]) for part in parts]
        tokens = [token for part in parts for token in part.tokens]
        sizes = len(tokens), len(parts), sum(part.rows for part in parts)
        assert all(size <= most for size, most in zip(sizes, self.most, strict=True)), sizes
        self.tokens.send(np.resize(np.array(tokens, np.int32), self.tokens.shape))
        self.steps.append([len(part.tokens) for part in parts])

    def run(self):
        tokens, logits, row, touched = iter(self.tokens.read().tolist()), self.logits.read(), 0, []
        for part in self.parts:
            found, reads, writes = self.read(part, [next(tokens) for _ in part.tokens])
            assert 0 <= part.rows <= (len(found) if self.layout.scores_every_row else 1) and found
            logits[row : row + part.rows, 0] = found[len(found) - part.rows :]
            row += part.rows
            touched.append((reads, writes))
        for index, (_, writes) in enumerate(touched):
            assert not any(writes & (a | b) for a, b in touched[:index] + touched[index + 1 :]), "one writes another's"
        self.logits.send(logits)

    def read(self, part, tokens):
        def cell(pool, position):
            block = part.tables[pool][position // self.layout.block_size]
            assert 0 <= block < self.capacities[pool], (pool, position, part)
            return pool, block, position % self.layout.block_size

        digest, reads, writes = self.cells[cell(0, part.start - 1)][1] if part.start else 0, set(), set()
        for pool, caches in enumerate(self.layout.caches):
            expected = digest
            for position in reversed(range(max(part.start + 1 - (caches.window or CONTEXT), 0), part.start)):
                reads.add(cell(pool, position))
                before, found = self.cells[cell(pool, position)]
                assert digest == NAN or found == expected, (pool, position, part)
                expected = before
        if self.layout.state_bytes is not None:
            assert digest == NAN or self.states[part.source] == digest, part
            assert 0 <= part.target < self.capacities[len(self.layout.caches)]
            reads.add(part.source)
            writes.add(part.target)
        found = []
        for position, token in enumerate(tokens, part.start):
            found.append(NAN if POISON in tokens else after(digest, token))
            for pool in range(len(self.layout.caches)):
                writes.add(cell(pool, position))
                self.cells[cell(pool, position)] = digest, found[-1]
            digest = found[-1]
        self.states |= {part.target: digest} if part.target != NONE else {}
        return found, reads, writes

    def begin(self, how, prompt, alternatives):
        self.seats += 1
        return how

    def end(self, seat):
        self.seats -= 1

    def submit(self, asks):
        logits, tokens, self.draws = self.logits.read()[:, 0].tolist(), self.tokens.read(), []
        for ask in asks:
            token = drawn_from(logits[ask.row], ask.seat.seed) if ask.given == NONE else ask.given
            self.draws.append(Draw(-1 if logits[ask.row] == NAN else token, logits[ask.row], {}))
            if ask.destination != NONE:
                tokens[ask.destination] = token
        self.tokens.send(tokens)

    def collect(self):
        return self.draws
