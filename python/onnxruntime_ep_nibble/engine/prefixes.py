"""The prefix cache: a tree of the blocks that sequences have filled, and the points at which their states were kept."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from nibble_models.turns import common_length

from .step import NONE, Layout

# Fewer tokens are read again. Copying their block would not be quicker.
_SHORTEST = 16
_tokens_of = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    """A block's worth of positions."""

    blocks: list[int]  # Its block in each pool of caches, or NONE. Without the first, the node is gone.
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    parent: "Node | None" = None
    children: "list[Node]" = field(default_factory=list)  # In the order of their tokens.
    marks: "list[Mark]" = field(default_factory=list)  # Those that lie in a child.

    def child(self, tokens: "array[int]") -> "Node | None":
        index = bisect_left(self.children, tokens, key=_tokens_of)
        return next((child for child in self.children[index : index + 1] if child.tokens == tokens), None)

    def nearest_child(self, tokens: "array[int]") -> "tuple[Node | None, int]":
        """And how many tokens it has in common with them."""
        index = bisect_left(self.children, tokens, key=_tokens_of)
        near = ((child, common_length(child.tokens, tokens)) for child in self.children[max(index - 1, 0) : index + 1])
        return max(near, key=lambda pair: pair[1], default=(None, 0))

    def link(self, parent: "Node", tokens: "array[int]") -> None:
        self.unlink()
        self.parent, self.tokens = parent, tokens
        insort(parent.children, self, key=_tokens_of)

    def unlink(self) -> None:
        if self.parent is not None:
            del self.parent.children[bisect_left(self.parent.children, self.tokens, key=_tokens_of)]
            self.parent = None

    def lose(self, pool: int) -> None:
        self.blocks[pool] = NONE
        if pool == 0:
            self.unlink()


@dataclass(eq=False, slots=True)
class Mark:
    """What was kept of a sequence at one length, besides its blocks."""

    length: int
    state: int = NONE
    row: int = NONE  # Among the saved logits. With it, the same prompt needs no step and gets the same bits.
    # A template rewrites a turn's tool calls once the next turn begins, so the start of a turn is kept for longer.
    begins_turn: bool = False
    node: Node | None = None  # Of its last token.
    parent: Node | None = None  # That node's.

    def lose(self, name: str) -> None:
        setattr(self, name, NONE)
        if self.parent is not None and self.state == self.row == NONE:
            self.parent.marks.remove(self)
            self.node = self.parent = None


class Hit(NamedTuple):
    length: int = 0
    nodes: Sequence[Node] = ()  # The last may have other tokens after the hit's.
    mark: Mark | None = None
    common: int = 0  # What the tree has of the tokens. It passes the length where a state or a window is missing.
    turn: Mark | None = None  # The last on the way that begins a turn.


def first_seen(position: int, window: int | None, block_size: int) -> int:
    """The first block that the token at `position` reads."""
    return 0 if window is None else max(position - window + 1, 0) // block_size


def find(root: Node, tokens: "array[int]", layout: Layout, most: int) -> Hit:
    """The longest start of `tokens`, up to `most`, from which a sequence can go on. All of them need their logits."""
    size, path, marks, common = layout.block_size, list[Node](), list[Mark](), 0
    while common < most and common == len(path) * size:
        parent, wanted = path[-1] if path else root, tokens[common : min(common + size, most)]
        child, count = (child, len(wanted)) if (child := parent.child(wanted)) else parent.nearest_child(wanted)
        if child is None or not count:
            break
        for mark in parent.marks:
            ending = mark.length - common
            if ending <= count and mark.node is not None and mark.node.tokens[:ending] == wanted[:ending]:
                marks.append(mark)
        path.append(child)
        common += count

    has_state = layout.state_bytes is not None
    marks.sort(key=lambda mark: -mark.length)
    turn = next((mark for mark in marks if mark.begins_turn and mark.state != NONE), None)
    for mark in marks:
        is_enough = mark.row != NONE if mark.length == len(tokens) else has_state
        if is_enough and has_state == (mark.state != NONE):
            nodes = path[: -(-mark.length // size)]
            if mark.node is not None and mark.node.parent is mark.parent:  # A twin's bits may differ.
                nodes[-1] = mark.node
            if _before_gap(nodes, mark.length, layout) == mark.length:
                return Hit(mark.length, nodes, mark, common, turn)
    length = 0 if has_state else min(common, len(tokens) - 1)
    while (shorter := _before_gap(path, length, layout)) < length:
        length = shorter
    return Hit(length, path[: -(-length // size)], None, common) if length >= _SHORTEST else Hit(common=common)


def _before_gap(nodes: Sequence[Node], length: int, layout: Layout) -> int:
    """`length`, or else the start of the last block that is lost of those that its next token would read."""
    size = layout.block_size
    lost = (
        index * size
        for pool, caches in enumerate(layout.caches[1:], 1)
        for index in range(first_seen(length, caches.window, size), -(-length // size))
        if nodes[index].blocks[pool] == NONE
    )
    return max(lost, default=length)
