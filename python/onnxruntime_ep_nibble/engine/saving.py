"""Copies of the states that cannot go back at will, from which a later prompt can go on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .state import State


@dataclass
class Mark:
    """A length of the sequence."""

    length: int = 0
    # A template rewrites a turn's tool calls once the next turn begins, so the start of a turn is kept for longer.
    begins_turn: bool = True


class Copies:
    """There are two, each allocated when it is first needed. A new one spares that of the latest turn's start."""

    def __init__(self, states: Sequence[State], remembers: Callable[[int, int], bool]) -> None:
        self._states, self._remembers = states, remembers
        self._saved = [Mark(), Mark()]
        self.wanted = Mark()  # The states are saved before a step makes them forget it.

    def is_due(self, length: int, tokens: int) -> bool:
        """Before a step that adds `tokens` to a sequence of `length`."""
        return 0 < self.wanted.length <= length and not self._remembers(self.wanted.length, length + tokens)

    def before_step(self, length: int, tokens: int) -> None:
        if self.is_due(length, tokens):
            wanted, self.wanted = self.wanted, Mark()
            if all(saved.length != length for saved in self._saved):
                copy = min((0, 1), key=lambda index: self._saved[index].length * self._saved[index].begins_turn)
                for state in self._states:
                    state.save(copy)
                self._saved[copy] = Mark(length, wanted.begins_turn)

    def go_back(self, held: int, length: int, multiple_of: int) -> int:
        """From a sequence of `held` tokens to `length`, or else to a smaller multiple. Returns where it got to."""
        if not self._remembers(length, held):
            reached = [
                self._reach(saved, min(length, saved.length) // multiple_of * multiple_of) for saved in self._saved
            ]
            length = max(reached)
            for state in self._states:
                if length:
                    state.restore(reached.index(length))
                else:
                    state.start_over()
        for saved in self._saved:
            saved.length = self._reach(saved, min(length, saved.length))
        self.wanted = Mark()
        return length

    def _reach(self, saved: Mark, length: int) -> int:
        return length if self._remembers(length, saved.length) else 0
