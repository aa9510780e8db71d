"""Weights of which some are stored in two parts, as MLX and llama.cpp keep them."""

import numpy as np

from .matrix import Matrix, alternated, joined
from .quantized import Floats
from .weights import CheckpointWeights

_HALVES = ("gate_proj", "up_proj")


class SplitWeights(CheckpointWeights):
    """Experts are stacks named as modules are: `experts.gate_proj.weight`, `experts.up_proj.bias`."""

    def has(self, name: str) -> bool:
        return super().has(name) or super().has(f"{name}.weight")

    def floats(self, name: str, *shape: int) -> Floats:
        module = name.removesuffix("_bias")
        if self.has(name) or not module.endswith("_proj"):
            return super().floats(name, *shape)
        if not module.endswith("gate_up_proj"):
            return super().floats(f"{module}.bias", *shape)
        halves = [self.floats(f"{half}.bias", shape[0], shape[1] // 2) for half in _halves(module, "gate_up_proj")]
        return np.stack(halves, axis=-1).reshape(shape)

    def dense(self, module: str, n: int, k: int, bias: bool) -> Floats:
        """Latent attention's expansion is split by head, into that of keys, which is transposed, and that of values."""
        keys, values = (module.replace("kv_b_proj", part) + ".weight" for part in ("embed_q", "unembed_out"))
        if not module.endswith("kv_b_proj") or not self.has(keys):
            return super().dense(module, n, k, bias)
        heads, size = (max(x, 1) for x in [*self._checkpoint.header(values).shape, 1, 1][:2])
        to_keys = self._values(keys, heads, k, n // heads - size).swapaxes(1, 2)
        return np.concatenate([to_keys, self._values(values, heads, size, k)], axis=1).reshape(n, k)

    def matrix(self, module: str, n: int, k: int, bias: bool) -> Matrix:
        if self.has(module) or not module.endswith("input_linear"):
            return super().matrix(module, n, k, bias)
        return joined([self.matrix(half, n // 2, k, bias) for half in _halves(module, "input_linear")])

    def stacked(self, name: str, count: int, n: int, k: int, transposed: bool = False) -> list[Matrix]:
        """gpt-oss, the one family whose stacks are `transposed`, also has gate and up rows in turn."""
        if super().has(name):
            return super().stacked(name, count, n, k, transposed)
        if self.has(name) or not name.endswith("gate_up_proj"):
            return super().stacked(f"{name}.weight", count, n, k)
        halves = [self.stacked(half, count, n // 2, k) for half in _halves(name, "gate_up_proj")]
        whole = [joined(pair) for pair in zip(*halves, strict=True)]
        return list(map(alternated, whole)) if transposed else whole


def _halves(module: str, suffix: str) -> list[str]:
    return [module.removesuffix(suffix) + half for half in _HALVES]
