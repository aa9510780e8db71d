"""Rounds each matrix of floats as the recipe says, with what is known of the values that it multiplies."""

from dataclasses import dataclass, field

from .matrix import Matrix
from .quantized import Floats
from .recipes import Kind, Recipe


@dataclass(frozen=True)
class Rounder:
    recipe: Recipe
    gains: dict[str, Floats] = field(default_factory=dict)  # Of each norm, by the name of its output.

    def rounded(self, matrix: Matrix, kind: Kind, x: str = "") -> Matrix:
        """`x` is the name of its input."""
        return matrix.rounded(getattr(self.recipe, kind), self.gains.get(x))

    def experts(self, first: list[Matrix], second: list[Matrix], x: str) -> tuple[list[Matrix], list[Matrix]]:
        return [self.rounded(matrix, "bulk", x) for matrix in first], [
            self.rounded(matrix, "bulk") for matrix in second
        ]
