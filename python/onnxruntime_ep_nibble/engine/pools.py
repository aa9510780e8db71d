"""Hands out the numbers of blocks, and remembers which of them the prefix cache would like to keep."""

from collections import OrderedDict
from collections.abc import Callable

from .planning import Size
from .step import NONE


class Pool:
    """A number is free, or in use, or idle: only the cache keeps it, until the pool needs it back."""

    def __init__(self, size: Size, grow: Callable[[int], bool] = lambda _: True) -> None:
        self.size, self._grow = size, grow
        self.capacity = 0
        self.touched = 0  # No larger number has been handed out.
        self.clear()

    def clear(self) -> None:
        self.is_refused = False  # Whether the device has had no memory for it. It does not ask again until told to.
        self._free = list(range(self.capacity))[::-1]
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # The first goes first.
        self._on_loss: dict[int, Callable[[], None]] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def reserve(self, count: int) -> bool:
        """Whether that many can be taken. It doubles if they need that, or grows by what the device still has."""
        needed = len(self._users) + count
        if needed <= self.capacity:
            return True
        if needed > self.size.limit or self.is_refused:
            return False
        wanted = min(max(needed + needed // 8, 2 * self.capacity, self.size.first), self.size.limit)
        while not self._grow(wanted):
            if wanted == needed:
                self.is_refused = True
                return False
            wanted = needed + (wanted - needed) // 2
        self._free[:0] = range(wanted - 1, self.capacity - 1, -1)
        self.capacity = wanted
        return True

    def take(self) -> int:
        """NONE if there is none."""
        if not self.reserve(1):
            return NONE
        if not self._free:
            self.forget(next(iter(self._idle)))
        number = self._free.pop()
        self._users[number] = 1
        self.touched = max(self.touched, number + 1)
        return number

    def hold(self, number: int) -> None:
        self._idle.pop(number, None)
        self._users[number] = self._users.get(number, 0) + 1

    def release(self, number: int, goes_first: bool = False) -> None:
        if users := self._users.pop(number) - 1:
            self._users[number] = users
        elif number in self._on_loss:
            self._idle[number] = None
            self._idle.move_to_end(number, last=not goes_first)
        else:
            self._free.append(number)

    def keep(self, number: int, on_loss: Callable[[], None]) -> None:
        """For the cache, in place of any earlier keeper."""
        self._on_loss[number] = on_loss

    def touch(self, number: int) -> None:
        """An idle number then goes last."""
        if number in self._idle:
            self._idle.move_to_end(number)

    def forget(self, number: int) -> None:
        """Takes it from the cache."""
        if on_loss := self._on_loss.pop(number, None):
            on_loss()
        if number in self._idle:
            del self._idle[number]
            self._free.append(number)

    def users(self, number: int) -> int:
        return self._users.get(number, 0)

    def is_kept(self, number: int) -> bool:
        return number in self._on_loss
