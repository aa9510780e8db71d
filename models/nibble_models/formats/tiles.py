"""Scales and zero points, of which a matrix has one for each tile: the whole of it, a row, a group or a block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from ..config import MAX_SIZE, Config
from ..errors import ModelError
from ..matrix import Indices
from .format import Shape

Tile = tuple[int, int]  # Rows and columns. Those at a matrix's edges may be cut short.
WHOLE: Tile = (MAX_SIZE**2, MAX_SIZE**2)
ROW: Tile = (1, WHOLE[1])
E8M0_TYPES = ("F8_E8M0", "U8")


@dataclass(frozen=True)
class Tiles:
    tensor: Tensor
    shape: Shape  # Of the weights.
    tile: Tile
    first_row: int = 0  # Of the matrix that is read, if that is a part of the weights.

    def at(self, rows: Indices, block_size: int) -> NDArray[Any]:
        """One for each block of these rows."""
        (n, k), (down, across) = self.shape[-2:], _counts(self.shape, self.tile)[-2:]
        rows, is_single = rows + self.first_row, math.prod(self.tensor.shape) == 1
        found = self.tensor.rows(0 * rows if is_single else rows // n * down + rows % n // self.tile[0], across)
        return found if block_size == self.tile[1] else found[:, np.arange(0, k, block_size) // self.tile[1]]

    def require_finite(self, products: NDArray[Any]) -> None:
        if not np.isfinite(products).all():
            raise ModelError(f"tensor {self.tensor.name} holds NaN or infinite values, or makes a weight infinite")


def read_tiles(
    checkpoint: Checkpoint, name: str, shape: Shape, tiles: Sequence[Tile], types: Sequence[str] = FLOAT_TYPES
) -> Tiles:
    """With the first of `tiles` that the tensor fits. Bytes are taken as the first of `types`."""
    header = checkpoint.header(name)
    tile = next((tile for tile in tiles if fits(header, shape, tile)), None)
    tensor = checkpoint.take(name, types, header.shape if tile else _counts(shape, tiles[0]))
    return Tiles(replace(tensor, type_name=types[0]) if tensor.type_name == "U8" else tensor, shape, tile or tiles[0])


def fits(tensor: Tensor, shape: Shape, tile: Tile) -> bool:
    """Writers leave out axes of length 1, or add some."""
    counts = _counts(shape, tile)
    if tile == WHOLE and math.prod(tensor.shape) == 1:
        return True
    if len(counts) == len(tensor.shape):
        return counts == tensor.shape
    return [size for size in counts if size != 1] == [size for size in tensor.shape if size != 1]


def read_tile(settings: Config, key: str) -> Tile:
    value = settings.values.get(key)
    if not isinstance(value, list) or len(value) != 2:
        raise ModelError(f"{settings.path}: {key} must be a list of two sizes, and is {value!r}")
    rows, columns = (replace(settings, values={key: size}).count(key) for size in value)
    return rows, columns


def _counts(shape: Shape, tile: Tile) -> list[int]:
    return [*shape[:-2], -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1])]
