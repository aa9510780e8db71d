"""An architecture's keys in a GGUF file. One that nothing has read is an error."""

import re
from typing import Any

from ..config import MAX_LAYERS, Config
from ..errors import ModelError
from .header import Header

# With these values, or with 0, a key changes nothing.
_NEUTRAL = {
    "attention.causal": True,
    "expert_weights_scale": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
# A rotation of the weights, which the activations would need too.
_ROTATED = "prism.hadamard."


class Settings:
    """Keys are given without the architecture's name, with which they start."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header, self._prefix = header, f"{architecture}."
        self._unread = {key for key in header.metadata.values if key.startswith((self._prefix, _ROTATED))}
        self.blocks = header.metadata.count(self._read("block_count"), at_most=MAX_LAYERS)
        # The last blocks may be for multi-token prediction.
        self.layers = self.blocks - header.metadata.count_or_zero(self._read("nextn_predict_layers"))
        if self.layers < 1:
            raise self.wrong("nextn_predict_layers", "less than block_count")

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.values.get(self._read(key), default)

    def count(self, key: str, default: int | None = None) -> int:
        """It may be given for each layer, with 0 for those that have no use for it."""
        value = self.get(key)
        if isinstance(value, list):
            value, *others = set(self.by_layer(key)) - {0} or {0}
            if others:
                raise self.wrong(key, "the same in all layers")
        if default is not None and not value:
            return default
        return Config(self.header.metadata.path, {self._read(key): value}).count(self._read(key))

    def number(self, key: str, default: float | None = None) -> float:
        return default if default is not None and not self.get(key) else self.header.metadata.number(self._read(key))

    def flag(self, key: str, default: bool = False) -> bool:
        return default if self.get(key) is None else self.header.metadata.flag(self._read(key))

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        values = self.get(key) if isinstance(self.get(key), list) else [self.get(key, default)] * self.blocks
        if len(values) != self.blocks or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.wrong(key, f"a count for each of {self.blocks} blocks")
        return list(values[: self.layers])

    def require(self, key: str, supported: object) -> None:
        self.header.metadata.require(self._read(key), supported)

    def ignore(self, *keys: str) -> None:
        """For keys that the converter writes, and that the architecture has no use for."""
        self._unread -= {self._prefix + key for key in keys}

    def has(self, pattern: str) -> bool:
        """Whether a layer has a tensor of such a name."""
        return bool(self.rows(pattern))

    def rows(self, pattern: str) -> int:
        """Of the first tensor of a layer that has such a name, or 0. Early files leave some sizes to the tensors."""
        found = (x for name, x in self.header.tensors.items() if re.fullmatch(rf"blk\.\d+\.({pattern})", name))
        return next((tensor.shape[-2:][0] for tensor in found), 0)

    def require_all_read(self) -> None:
        for key in sorted(self._unread):
            value = self.header.metadata.values[key]
            if value != _NEUTRAL.get(key.removeprefix(self._prefix)) and (value != 0 or value is False):
                raise ModelError(f"{self.header.metadata.path}: {key} = {value!r:.80} is not supported")

    def wrong(self, key: str, expected: str) -> ModelError:
        return ModelError(
            f"{self.header.metadata.path}: {self._read(key)} must be {expected}, and is {self.get(key)!r:.80}"
        )

    def _read(self, key: str) -> str:
        self._unread.discard(self._prefix + key)
        return self._prefix + key
