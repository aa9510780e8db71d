"""A GGUF file's tensors as the family knows them, with the converter's rewrites undone."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import Checkpoint, Tensor
from ..config import Config
from ..errors import ModelError
from ..matrix import Indices, Matrix, by_group, in_each_head
from ..quantized import Floats
from ..recipes import Choice
from ..split_weights import SplitWeights
from .architectures import Architecture
from .blocks import TYPES, Ggml
from .configs import ROPE_TENSOR
from .settings import Settings

_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d*)\.(.+)")
_SHORTEST_RUN = 16  # Of columns that may move together, which is the operators' smallest block.


@dataclass(frozen=True)
class _Rows(Tensor):
    """Some rows of a stored tensor, in another order."""

    order: Indices = field(compare=False)

    def read(self) -> NDArray[Any]:
        return self.rows(np.arange(len(self.order)), math.prod(self.shape) // len(self.order)).reshape(self.shape)

    def rows(self, rows: Indices, width: int) -> NDArray[Any]:
        return super().rows(self.order[rows], width)


class Tensors(Checkpoint):
    def __init__(self, settings: Settings, architecture: Architecture, config: Config) -> None:
        super().__init__([])
        self._path, self._architecture, self._config = config.path, architecture, config
        for tensor in settings.header.tensors.values():
            match = _IN_LAYER.fullmatch(tensor.name)
            if (layer := int(match[1]) if match else -1) >= settings.blocks:
                raise settings.wrong("block_count", f"more than {layer}, for tensor {tensor.name}")
            if layer >= settings.layers or (tensor.name == ROPE_TENSOR and architecture.divides_frequencies):
                continue
            if tensor.type_name not in TYPES:
                raise ModelError(
                    f"{tensor.shard}: tensor {tensor.name} has type {tensor.type_name}, which is not supported"
                )
            own = _renamed(match[2], architecture.names) if match else _renamed(tensor.name, architecture.end_names)
            if own is None:
                raise ModelError(f"{tensor.shard}: the export would drop tensor {tensor.name}, which it does not know")
            for name, part in self._undone(own, tensor):
                self._add(f"model.layers.{layer}.{name}" if match else name, part)

    def header(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"{self._path}: tensor {self._spelling(name)} is missing")
        return super().header(name)

    def take(self, name: str, types: Collection[str], shape: Sequence[int]) -> Tensor:
        """The converter adds and drops axes of one, and gives a norm of Mamba-2 a row for each group."""
        tensor = self.header(name)
        stored = [math.prod(tensor.shape)] if tensor.name.endswith("ssm_norm.weight") else tensor.shape
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            raise self._misshapen(tensor, str(list(shape)))
        self._tensors[name] = replace(tensor, shape=list(shape))
        return super().take(name, types, shape)

    def value_order(self, size: int) -> Indices:
        """Where the rows of the value heads lie, each of this size, in a file that tiles them."""
        keys, values = (self._config.count(f"linear_num_{x}_heads") for x in ("key", "value"))
        return np.arange(values * size).reshape(-1, keys, size).swapaxes(0, 1).reshape(-1)

    def _add(self, name: str, tensor: Tensor) -> None:
        if name in self:
            raise ModelError(
                f"{self._path}: tensors {self._tensors[name].name} and {tensor.name} hold the same weights"
            )
        self._tensors[name] = tensor
        self._unused.add(name)

    def _undone(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        module, _, leaf = name.rpartition(".")
        if module.startswith("linear_attn") or (module.endswith("qkv_proj") and self._is_recurrent(tensor)):
            yield from self._of_delta(name.replace("self_attn.qkv_proj", "linear_attn.in_proj_qkv"), tensor)
        elif module.endswith("qkv_proj"):
            sizes = self._attention_sizes(tensor)
            self._require_rows(tensor, sum(sizes))
            for letter, rows in zip("qkv", by_group(1, sizes), strict=True):
                yield f"{module.replace('qkv', letter)}.{leaf}", _of_rows(tensor, self._unpaired(letter, rows))
        elif module.endswith(("q_proj", "k_proj")) and self._architecture.pairs_neighbours:
            letter = module[-len("q_proj")]
            self._require_rows(tensor, size := self._attention_sizes(tensor)[letter == "k"])
            yield name, _of_rows(tensor, self._unpaired(letter, np.arange(size)))
        else:
            yield name, tensor

    def _attention_sizes(self, tensor: Tensor) -> list[int]:
        """The rows of queries, keys and values."""
        config, layer = self._config, tensor.name.split(".")[1]
        config = replace(config, values=config.values | config.values.get("per_layer_config", {}).get(layer, {}))
        size, kv_heads = config.count("head_dim"), config.count("num_key_value_heads")
        has_gate = config.has("linear_num_key_heads")
        return [config.count("num_attention_heads") * size * (1 + has_gate), kv_heads * size, kv_heads * size]

    def _unpaired(self, letter: str, rows: Indices) -> Indices:
        if letter == "v" or not self._architecture.pairs_neighbours:
            return rows
        size = self._config.count("head_dim")
        return rows[in_each_head(np.r_[0:size:2, 1:size:2], len(rows) // size)]

    def _is_recurrent(self, tensor: Tensor) -> bool:
        """Gated DeltaNet's first projection has the name of attention's three in one."""
        kinds = self._config.values.get("layer_types") if self._config.has("linear_num_key_heads") else None
        return kinds is not None and kinds[int(tensor.name.split(".")[1])] == "linear_attention"

    def _of_delta(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        part, count = name.split(".")[1], self._config.count
        key_heads, heads, size = (count(f"linear_{x}") for x in ("num_key_heads", "num_value_heads", "value_head_dim"))
        keys, values = key_heads * count("linear_key_head_dim"), heads * size
        if part == "in_proj_qkvz":  # Qwen3-Next's go key head by key head.
            self._require_rows(tensor, 2 * keys + 2 * values)
            *qkv, gate = by_group(key_heads, [keys // key_heads] * 2 + [values // key_heads] * 2)
            orders = {"in_proj_qkv": np.concatenate(qkv), "in_proj_z": gate}
        elif part == "in_proj_ba":
            self._require_rows(tensor, 2 * heads)
            orders = dict(zip(("in_proj_b", "in_proj_a"), by_group(key_heads, [heads // key_heads] * 2), strict=True))
        elif self._architecture.tiles_value_heads and part not in ("norm", "out_proj"):
            before = 2 * keys if part in ("in_proj_qkv", "conv1d") else 0
            size = size if before or part == "in_proj_z" else 1
            self._require_rows(tensor, before + heads * size)
            orders = {part: np.r_[:before, before + self.value_order(size)]}
        else:
            yield name, tensor
            return
        yield from ((name.replace(part, new), _of_rows(tensor, order)) for new, order in orders.items())

    def _require_rows(self, tensor: Tensor, rows: int) -> None:
        if tensor.shape[0] != rows or len(tensor.shape) > 2:
            raise self._misshapen(tensor, f"{rows} rows")

    def _misshapen(self, tensor: Tensor, expected: str) -> ModelError:
        return ModelError(
            f"{tensor.shard}: tensor {tensor.name} has shape {tensor.shape}, but the settings imply {expected}"
        )

    def _spelling(self, name: str) -> str:
        """As a file would have it."""
        match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        names = self._architecture.names if match else self._architecture.end_names
        found = _renamed(match[2] if match else name, {own: key for key, own in reversed(names.items())})
        return name if found is None else f"blk.{match[1]}.{found}" if match else found


class GgufWeights(SplitWeights):
    def __init__(self, settings: Settings, architecture: Architecture, config: Config, choice: Choice) -> None:
        self._tensors, self._settings = Tensors(settings, architecture, config), settings
        self._tiles_value_heads, self._config = architecture.tiles_value_heads, config
        super().__init__(self._tensors, Ggml(), choice)

    def has(self, name: str) -> bool:
        """Experts are always stacked, so a stack that is not there is to be named as missing."""
        return super().has(name) or name.endswith("experts.down_proj")

    def floats(self, name: str, *shape: int) -> Floats:
        values = super().floats(name, *shape)
        if not name.endswith("A_log"):
            return values
        if values.max() >= 0:  # The file has -exp(A_log).
            raise ModelError(f"{self._config.path}: tensor {self._tensors.header(name).name} must be negative")
        return np.log(-values)

    def factors(self, name: str, size: int, offset: float = 0.0) -> Floats:
        """The converter has added the offset."""
        return self.floats(name, size)

    def matrix(self, module: str, n: int, k: int, bias: bool) -> Matrix:
        matrix = super().matrix(module, n, k, bias)
        if not (self._tiles_value_heads and module.endswith("linear_attn.out_proj")):
            return matrix
        size = self._config.count("linear_value_head_dim", multiple_of=_SHORTEST_RUN)
        return matrix.columns(self._tensors.value_order(size))

    def is_f32(self, _model: object) -> bool:
        """Its small tensors are F32 whatever the model's type was."""
        return False

    def has_fp4_experts(self) -> bool:
        return any(".experts." in name and tensor.type_name == "MXFP4" for name, tensor in self._tensors.items())

    def require_layers(self, count: int) -> None:
        if not self._tensors.unused(f"model.layers.{count - 1}."):
            raise self._settings.wrong("block_count", f"less, since blk.{count - 1} has no tensors")

    def require_all_used(self) -> None:
        if names := self._tensors.unused():
            raise ModelError(
                f"{self._config.path}: the export would drop tensor {names[0]}, which its settings do not use"
            )


def _renamed(name: str, names: dict[str, str]) -> str | None:
    module, _, leaf = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{leaf}" if module in names and leaf in ("weight", "bias") else None)


def _of_rows(tensor: Tensor, order: Indices) -> Tensor:
    return replace(_Rows(**vars(tensor), order=order), shape=[len(order), *tensor.shape[1:]])
