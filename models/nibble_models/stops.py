"""Ends a text before the first of some strings, as it arrives. A piece takes about as long however many there are."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._firsts, self._lasts = {stop[0] for stop in stops}, {stop[-1] for stop in stops}
        # Backwards, and none begins with another: so only the one that sorts just before a text can begin it.
        self._backwards: list[str] = []
        for stop in sorted(stop[::-1] for stop in stops):
            if not self._backwards or not stop.startswith(self._backwards[-1]):
                self._backwards.append(stop)
        self._held = ""  # It may be the start of a stop.
        self.is_met = False

    def add(self, new: str) -> str:
        """The text that is now known to come before any stop."""
        if not self._held and self._firsts.isdisjoint(new):
            return new
        text = self._held + new
        for end, character in enumerate(new, len(self._held)):
            if character in self._lasts and self._ends_stop(text[end::-1]):
                self.is_met, self._held = True, ""
                return text[: min(start for stop in self._stops if (start := text.find(stop)) >= 0)]
        for start, character in enumerate(text):
            if character in self._firsts and self._begins_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        self._held = ""
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _ends_stop(self, backwards: str) -> bool:
        return backwards.startswith(self._backwards[bisect_right(self._backwards, backwards) - 1])

    def _begins_stop(self, text: str) -> bool:
        return self._stops[bisect_left(self._stops, text) % len(self._stops)].startswith(text)
