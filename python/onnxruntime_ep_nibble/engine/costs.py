"""What a model's caches, logits and steps will take of a GPU's memory. It is known from the graph, before the load."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from onnx import GraphProto, TypeProto, helper

from nibble_models.config import MAX_POSITIONS
from nibble_models.folder import Folder, StateNames

from .._placement import Placement
from .buckets import table_width
from .links import shape_of
from .packing import Packing
from .planning import Limits
from .runner import BLOCK_SIZE
from .sampler import ADJUSTMENT_BYTES
from .step import Caches, Layout
from .storage import aligned

_PAGE, _POOLED = 2 << 20, 1 << 20
# The plain runner holds a sequence's caches, a copy for the prefix cache, and the larger ones that they move to.
_PLAIN_COPIES = 3


@dataclass(frozen=True)
class Costs:
    layout: Layout
    tensors: tuple[tuple[int, ...], ...]  # For each pool, the bytes of an entry in each of its tensors.
    context: int
    vocabulary: int
    logit_bytes: int
    work_bytes: int
    work_bytes_per_token: int

    @classmethod
    def of(cls, graph: GraphProto, folder: Folder, packing: Packing | None, placement: Placement) -> Self:
        """`graph` is adapted, and `packing` is None for the plain runner."""
        declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}

        def entries(states: Iterable[StateNames], copies: int = 1) -> tuple[int, ...]:
            return tuple(_entry_bytes(declared[each.past], each, folder) * copies for each in states)

        if packing:
            tensors = [entries(states) for states in (*packing.caches.values(), *filter(None, [packing.states]))]
            caches = tuple(Caches(window, sum(pool)) for window, pool in zip(packing.caches, tensors, strict=False))
            layout = Layout(BLOCK_SIZE, caches, sum(tensors[-1]) if packing.states else None)
        else:
            present = [names for names in folder.states if names.past in declared]
            tensors = [entries((n for n in present if n.is_cache == kind), _PLAIN_COPIES) for kind in (True, False)]
            layout = Layout(BLOCK_SIZE, (Caches(None, sum(tensors[0])),), sum(tensors[1]), is_packed=False)
        logits = declared[folder.logits_output]
        vocabulary = logits.shape.dim[-1].dim_value or folder.vocab_size
        work = placement.work_bytes, placement.work_bytes_per_token
        return cls(layout, tuple(tensors), folder.context_length, vocabulary, _itemsize(logits), *work)

    def pool_bytes(self, capacities: Sequence[int], is_fixed: bool) -> int:
        """The tensors of a packed runner's pool share a buffer, if that is not meant to grow."""
        pools = [[aligned(size * count) for size in pool] for pool, count in zip(self.tensors, capacities, strict=True)]
        return sum(_held(sum(pool)) if is_fixed and self.layout.is_packed else sum(map(_held, pool)) for pool in pools)

    def step_bytes(self, tokens: int, sequences: int, rows: int) -> int:
        """The plugin's working memory, the step's integers, and so many rows of logits."""
        tables = len(self.layout.caches) * table_width(min(self.context, MAX_POSITIONS) // BLOCK_SIZE + 1)
        integers = _held(4 * (8 * tokens + sequences * tables))
        logits = _held(rows * self.vocabulary * self.logit_bytes)
        return self.work_bytes + tokens * self.work_bytes_per_token + integers + logits

    def penalty_bytes(self, sequences: int) -> int:
        """If all have a penalty or a bias. Their rows double, beside the old ones; one more row covers the masks."""
        row, rows = ADJUSTMENT_BYTES * self.vocabulary, 1 << (sequences - 1).bit_length()
        return _held(rows * row) + _held((rows // 2 + 1) * row)

    def engine_bytes(self, limits: Limits, is_fixed: bool) -> int:
        """With full pools, in the largest step, and with no penalties."""
        step = self.step_bytes(limits.tokens, limits.sequences, limits.rows + limits.saved_rows)
        return step + self.pool_bytes([pool.limit for pool in limits.pools], is_fixed)


def _entry_bytes(tensor: TypeProto.Tensor, names: StateNames, folder: Folder) -> int:
    """Of a block of a cache, or of a state. A size that is open is refused later."""
    shape = shape_of(tensor)
    sizes = [*folder.cache_sizes(shape), BLOCK_SIZE] if names.is_cache else shape[1:]
    return math.prod(size for size in sizes if isinstance(size, int)) * _itemsize(tensor)


def _itemsize(tensor: TypeProto.Tensor) -> int:
    return int(helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize)


def _held(size: int) -> int:
    """The driver gives a large buffer whole pages, and the plugin's pool rounds a small one up by an eighth at most."""
    return size + (-size % _PAGE if size >= _POOLED else size // 8)
