"""Stores each matrix, rounding floats as the recipe says, with what is known of the values that they multiply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .calibration.sites import Dense, Routed
from .graph import Graph
from .matrix import Matrix, form_of
from .operands import Operands, store_experts, store_matrix
from .quantized import Floats, Form
from .recipes import Kind, Recipe

_ROUTER_DOUBT = 0.5  # Added to each channel's importance, whose mean is 1.


@dataclass(frozen=True)
class Rounder:
    recipe: Recipe
    native_mxfp4: bool = False
    sites: list[Dense | Routed] = field(default_factory=list)  # What calibration could improve.
    # Two estimates of which channels of a value are large, by its name.
    _by_gain: dict[str, Floats] = field(default_factory=dict)
    _by_router: dict[str, Floats] = field(default_factory=dict)

    def note_norm(self, output: str, gain: Floats) -> None:
        self._by_gain[output] = _relative_squares(gain)

    def note_router(self, x: str, weights: Floats) -> None:
        """A router learns large weights for the large channels. The norm before it gives those small gains."""
        self._by_router[x] = _relative_squares(weights).mean(axis=0) + np.float32(_ROUTER_DOUBT)

    def rounded(self, matrix: Matrix, form: Form, importance: Floats | None = None) -> Matrix:
        """Every matrix comes through here."""
        return matrix.rounded(form, importance)

    def head(self, matrix: Matrix, gain: Floats) -> Matrix:
        return self.rounded(matrix, self.recipe.head, _relative_squares(gain))

    def store(self, graph: Graph, name: str, matrix: Matrix, kind: Kind, x: str) -> Operands:
        """`x` is the name of its input."""
        estimates = self._by_gain if kind == "mixers" else self._by_router
        rounded = self.rounded(matrix, getattr(self.recipe, kind), estimates.get(x))
        stored = store_matrix(graph, name, rounded)
        if matrix.form is None and (form := form_of([rounded])).bits == 4:
            self.sites.append(Dense(x, matrix, form, *stored.puts))
        return stored

    def store_experts(
        self, graph: Graph, layers: dict[str, list[Matrix]], x: str, routing: tuple[str, str], node: Mapping[str, Any]
    ) -> Operands:
        """`routing` has the names of the router's scores and weights, and `node` QMoE's other attributes."""
        lengths = [experts[0].shape[1] for experts in layers.values()]
        asked = replace(self.recipe.experts, block_size=math.gcd(self.recipe.experts.block_size, *lengths))
        rounded = {
            name: [self.rounded(matrix, asked, importance) for matrix in experts]
            for (name, experts), importance in zip(layers.items(), (self._by_router.get(x), None), strict=True)
        }
        stored = store_experts(graph, rounded, routing[1], self.native_mxfp4)
        form = form_of([matrix for experts in rounded.values() for matrix in experts])
        if form.bits == 4 and not any(matrix.form for experts in layers.values() for matrix in experts):
            self.sites.append(Routed(x, routing[0], list(layers.values()), node, form, stored.puts))
        return stored


def _relative_squares(values: Floats) -> Floats:
    squares = np.square(values, dtype=np.float64)
    return np.asarray(squares / (squares.mean() or 1), np.float32)
