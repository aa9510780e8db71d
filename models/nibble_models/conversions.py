"""Converts the matrices whose codes ONNX cannot hold, and says what that did and what it cost.

An error here is a mean squared one: those of two roundings add, and a model's divergence grows in step with them.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .matrix import Indices, Matrix
from .quantized import Floats, Form
from .recipes import Choice

_PLAIN = Form(8, 32)
_SAMPLES, _VALUES_PER_SAMPLE = 64, 1 << 14
_NVFP4_NOTE = (
    "NVFP4 stays as it is in routed experts whose gate and up share a global scale. Elsewhere it becomes int8 codes of "
    "the same values, at twice the size, whose scales are rounded to the float type"
)


@dataclass(frozen=True)
class Inexact:
    """A quantized matrix that no integer codes with whole zero points hold exactly."""

    kind: str
    bits: float  # For each weight in the checkpoint, with the scales.
    shape: tuple[int, int]
    read: Callable[[Indices], Floats]  # Its exact values.
    steps: Callable[[Indices], Floats]  # The spacing of its grid, for each weight or each block.
    closest: Callable[[], Matrix] | None = None  # A conversion that knows the grid, in place of plain rounding.


class Conversions:
    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._done: dict[tuple[str, Form | None], list[tuple[Inexact, Matrix]]] = defaultdict(list)
        self._notes: list[str] = []

    def converted(self, source: Matrix | Inexact) -> Matrix:
        """To floats if the user chose how to round, unless its codes fit 4 bits as they are."""
        if isinstance(source, Matrix):
            if source.form and source.form.fp4_scale and source.form.block_size == 16:
                self.note(_NVFP4_NOTE)
            return source
        floats = Matrix(source.shape, None, source.read)
        matrix = source.closest() if source.closest else floats.rounded(_PLAIN)
        if not self._choice.is_default and matrix.form and matrix.form.bits > 4:
            matrix = floats
        self._done[source.kind, matrix.form].append((source, matrix))
        return matrix

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def report(self, scale_bits: int) -> dict[str, Any]:
        """Prints it, and returns it for the export's record. The checkpoint must still be open."""
        entries = [_entry(kind, form, pairs, scale_bits) for (kind, form), pairs in self._done.items()]
        if len({form.bits for _, form in self._done if form}) > 1:
            self.note("Matrices that share a node, as a layer's experts do, are all stored at its greatest width")
        for line in (*map(_sentence, entries), *self._notes):
            print(line, file=sys.stderr)
        return {key: value for key, value in {"conversions": entries, "notes": self._notes}.items() if value}


def _entry(kind: str, form: Form | None, pairs: Sequence[tuple[Inexact, Matrix]], scale_bits: int) -> dict[str, Any]:
    sizes = [source.shape[0] * source.shape[1] for source, _ in pairs]
    before = np.average([source.bits for source, _ in pairs], weights=sizes)
    entry = {"from": kind, "weights": sum(sizes), "bits_before": round(float(before), 2)}
    if form is None:
        return entry | {"to": "the chosen rounding"}
    return entry | {
        "to": f"int{form.bits} in blocks of {form.block_size}",
        "bits_after": round(form.bits + (scale_bits + form.bits * form.has_zeros) / form.block_size, 2),
        "added_error": float(f"{_added_error(pairs, sizes):.2g}"),
    }


def _added_error(pairs: Sequence[tuple[Inexact, Matrix]], sizes: Sequence[int]) -> float:
    """As a share of the source's own, a twelfth of its step's square, at places spread evenly over all the weights."""
    starts, added, own = np.cumsum([0, *sizes]), 0.0, 0.0
    for place in np.linspace(0, starts[-1], _SAMPLES, endpoint=False, dtype=np.int64):
        index = int(np.searchsorted(starts, place, side="right")) - 1
        source, matrix = pairs[index]
        n, k = source.shape
        count = max(_VALUES_PER_SAMPLE // k, 1)
        first = (place - starts[index]) // k // count * count
        rows = np.arange(first, min(first + count, n))
        added += np.square(matrix.floats(rows) - source.read(rows), dtype=np.float64).mean()
        own += np.square(source.steps(rows), dtype=np.float64).mean() / 12
    return added / own if own else 0.0


def _sentence(entry: dict[str, Any]) -> str:
    start = f"Converted {entry['weights']:,} weights from {entry['from']} at {entry['bits_before']:g} bits each"
    if "added_error" not in entry:
        return f"{start} to {entry['to']}, whose error adds to the checkpoint's own"
    cost = f"which adds {100 * entry['added_error']:.2g}% to the checkpoint's own squared error"
    return f"{start} to {entry['to']} at {entry['bits_after']:g}, {cost}"
