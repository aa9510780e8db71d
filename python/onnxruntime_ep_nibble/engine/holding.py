"""The blocks and the state that one sequence holds, and what it leaves to the prefix cache."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from .pools import Pool
from .prefixes import Hit, Mark, Node, first_seen
from .step import NONE, Layout


@dataclass
class Store:
    """What all sequences share."""

    layout: Layout
    caches: list[Pool]
    states: Pool | None
    rows: Pool  # Of saved logits.
    copy_block: Callable[[int, int, int], None]
    root: Node = field(default_factory=lambda: Node([]))

    @property
    def pools(self) -> list[Pool]:
        return [*self.caches, *filter(None, [self.states])]


class Holding:
    """Others may read its blocks, so it writes only past what it took from the cache."""

    def __init__(self, store: Store, resumes: Collection[int]) -> None:
        """Later prompts are likely to go on from the lengths `resumes`, so their windows are kept for longer."""
        self._store, self._size, self._resumes = store, store.layout.block_size, resumes
        self._windows = [caches.window for caches in store.layout.caches]
        self._nodes: list[Node] = []
        self._firsts = [0] * len(self._windows)  # The blocks before these are behind the window, and given back.
        self._marks: list[Mark] = []  # Those that the tree does not have yet.
        self.tables = [array("i") for _ in self._windows]
        self.room = 0  # Until a step reaches this position, it need not call `extend`.
        self.state = self.row = NONE
        self.shares_state = True  # Then the next step must write another.

    def start(self, hit: Hit, length: int, spare: int) -> bool:
        """Takes the full caches' blocks for `length` positions, if `spare` more are then left. If not, release it."""
        store, whole = self._store, hit.length // self._size
        self._nodes = list(hit.nodes)
        for index, (pool, window) in enumerate(zip(store.caches, self._windows, strict=True)):
            first = self._firsts[index] = first_seen(hit.length, window, self._size)
            self.tables[index].extend([NONE] * first + [node.blocks[index] for node in hit.nodes[first:]])
            for block in self.tables[index][first:]:
                pool.hold(block)
        if hit.mark and store.states:
            store.states.hold(hit.mark.state)
            store.states.touch(hit.turn.state if hit.turn else NONE)
            self.state = hit.mark.state
        if hit.mark and hit.length == length:
            store.rows.hold(hit.mark.row)
            self.row = hit.mark.row

        blocks, is_partial = -(-length // self._size), whole < len(hit.nodes)
        if not store.caches[0].reserve(blocks - whole + spare):
            return False
        if is_partial:
            if not all(pool.reserve(1) for pool in store.caches):
                return False
            self._nodes.pop()
            for index, source in enumerate([table.pop() for table in self.tables]):
                store.copy_block(index, source, self._add_block(index))
                store.caches[index].release(source)
        while len(self._nodes) < blocks:
            self._add_block(0)
        return True

    def _add_block(self, index: int) -> int:
        pool, table = self._store.caches[index], self.tables[index]
        if index == 0:
            self._nodes.append(Node([NONE] * len(self.tables)))
        node = self._nodes[len(table)]
        node.blocks[index] = block = pool.take()
        pool.keep(block, partial(node.lose, index))
        table.append(block)
        return block

    def extend(self, start: int, end: int) -> bool:
        """For a step that reads those positions. False if there are too few blocks."""
        blocks = -(-end // self._size)
        for index, (pool, table, window) in enumerate(zip(self._store.caches, self.tables, self._windows, strict=True)):
            first = first_seen(start, window, self._size)
            for behind in range(self._firsts[index], first):
                is_wanted = any(first_seen(at, window, self._size) <= behind < at / self._size for at in self._resumes)
                pool.release(table[behind], goes_first=not is_wanted)
                table[behind] = NONE
            self._firsts[index] = first
            if not pool.reserve(blocks - len(table)):
                return False
            while len(table) < blocks:
                self._add_block(index)
        self.room = blocks * self._size if end == start + 1 else 0  # A chunk leaves blocks behind the window.
        return True

    def own_state(self, after_step: list[int]) -> bool:
        """Gets a state to write. The one that the step reads goes into `after_step`, for the caller to release."""
        if states := self._store.states:
            if (fresh := states.take()) != NONE:
                after_step.extend([self.state] * (self.state != NONE))
                self.state = fresh
            elif states.users(self.state) == 1:
                states.forget(self.state)
            else:
                return False
        self.shares_state = False
        return True

    def mark(self, length: int, begins_turn: bool = False) -> Mark:
        """Leaves the state, which is that of `length`, to the cache."""
        mark, states = Mark(length, begins_turn=begins_turn), self._store.states
        self._marks.append(mark)
        if states and self.state != NONE and not states.is_kept(self.state):
            mark.state, self.shares_state = self.state, True
            states.keep(self.state, partial(mark.lose, "state"))
        return mark

    def save_row(self, mark: Mark) -> int:
        """The row to which the caller must copy the mark's logits, or NONE."""
        rows = self._store.rows
        mark.row = rows.take()
        if mark.row != NONE:
            rows.keep(mark.row, partial(mark.lose, "row"))
            rows.release(mark.row)
        return mark.row

    def release_row(self) -> None:
        if self.row != NONE:
            self._store.rows.release(self.row)
            self.row = NONE

    def publish(self, tokens: "array[int]") -> list[Node]:
        """Lets others find the first positions, which have those tokens. Returns their nodes in the tree."""
        path = [self._store.root]
        for node, start in zip(self._nodes, range(0, len(tokens), self._size), strict=False):
            content = tokens[start : start + self._size]
            twin = node if node.parent is path[-1] and node.tokens == content else path[-1].child(content)
            if twin is None:
                node.link(path[-1], content)
            elif twin is not node:
                self._hand_over(node, twin)
            path.append(twin or node)
        for mark in self._marks:
            if mark.length <= len(tokens) and (mark.state != NONE or mark.row != NONE):
                index = (mark.length - 1) // self._size
                mark.parent, mark.node = path[index : index + 2]
                mark.parent.marks.append(mark)
        self._marks = [mark for mark in self._marks if mark.length > len(tokens)]
        return path[1:]

    def _hand_over(self, node: Node, twin: Node) -> None:
        """The blocks of windows that the twin has lost."""
        if len(twin.tokens) == self._size:  # This sequence may still add to any other.
            for index, block in enumerate(node.blocks):
                if block != NONE and twin.blocks[index] == NONE:
                    twin.blocks[index], node.blocks[index] = block, NONE
                    self._store.caches[index].keep(block, partial(twin.lose, index))

    def release(self, tokens: "array[int]") -> None:
        """Publishes `tokens` first. A sequence's last blocks are the first to be taken from the cache."""
        store, path = self._store, self.publish(tokens)
        for node in self._nodes:
            if node.parent is None:
                for pool, block in zip(store.caches, list(node.blocks), strict=True):
                    pool.forget(block)
        for pool, table, first in zip(store.caches, self.tables, self._firsts, strict=True):
            for block in reversed(table[first:]):
                pool.release(block)
        for node in reversed(path):
            store.caches[0].touch(node.blocks[0])
        for mark in self._marks:
            store.rows.forget(mark.row)
            if store.states:
                store.states.forget(mark.state)
        if store.states and self.state != NONE:
            store.states.release(self.state)
        self.release_row()
