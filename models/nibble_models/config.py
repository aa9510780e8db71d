"""Checked access to the values of a JSON settings file."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .errors import ModelError
from .files import read_json

# Far above any real model's. They make an absurd size an error before anything is built from it.
MAX_SIZE = 1 << 24
MAX_POSITIONS = 1 << 22
MAX_LAYERS = MAX_HEAD_SIZE = 4096
# Numbers end up in f32, as themselves or as their reciprocals.
_SMALLEST, _LARGEST = 1e-38, 1e38


@dataclass(frozen=True)
class Config:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_json(path))

    def has(self, key: str) -> bool:
        """A null counts as absent."""
        return self.values.get(key) is not None

    def is_null(self, key: str) -> bool:
        return key in self.values and self.values[key] is None

    def with_defaults(self, **defaults: Any) -> Self:
        return type(self)(self.path, self.values | {key: x for key, x in defaults.items() if not self.has(key)})

    def with_aliases(self, aliases: dict[str, str]) -> Self:
        """The value of an alias, if it has one, becomes that of the key which it stands for."""
        return type(self)(self.path, self.values | {key: self.values[x] for x, key in aliases.items() if self.has(x)})

    def flag(self, key: str) -> bool:
        """False if absent."""
        if self.has(key) and self.values[key] not in (False, True):
            raise self._wrong(key, "true or false")
        return bool(self.values.get(key))

    def choice(self, key: str, supported: Collection[str]) -> str:
        value = self.values.get(key)
        if not isinstance(value, str) or value.lower() not in supported:
            raise self._wrong(key, " or ".join(supported))
        return value.lower()

    def section(self, key: str) -> Self:
        value = self.values.get(key)
        if not isinstance(value, dict):
            raise self._wrong(key, "an object")
        return type(self)(self.path, value)

    def count(self, key: str, multiple_of: int = 1, at_most: int = MAX_SIZE) -> int:
        value = self.values.get(key)
        if type(value) is not int or value <= 0 or value % multiple_of:
            raise self._wrong(key, "a positive integer" if multiple_of == 1 else f"a multiple of {multiple_of}")
        if value > at_most:
            raise self._wrong(key, f"at most {at_most}")
        return value

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.has(key) and self.values[key] != 0 else 0

    def number(self, key: str, above: float = _SMALLEST) -> float:
        value = self.values.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise self._wrong(key, "a positive number")
        if not above < value < _LARGEST:
            raise self._wrong(key, f"between {above:g} and {_LARGEST:g}")
        return float(value)

    def token_ids(self, key: str) -> list[int]:
        value = self.values.get(key)
        ids: list[Any] = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self._wrong(key, "a token id or a list of them")
        return ids

    def require(self, key: str, supported: object) -> None:
        """For a setting of which one value is supported, and that value is its default."""
        if self.has(key) and self.values[key] != supported:
            raise ModelError(f"{self.path}: {key} = {self.values[key]!r} is not supported, only {supported!r}")

    def _wrong(self, key: str, expected: str) -> ModelError:
        found = repr(self.values[key]) if key in self.values else "missing"
        return ModelError(f"{self.path}: {key} must be {expected}, and is {found}")
