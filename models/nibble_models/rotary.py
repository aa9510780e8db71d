"""Rotary position embeddings: a config's settings, as the tables that attention takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .config import MAX_POSITIONS, Config
from .errors import ModelError
from .quantized import Floats

_VALUES_PER_PIECE = 1 << 20


@dataclass(frozen=True)
class Rotary:
    frequencies: NDArray[np.float64]  # Radians per position, for each pair of a head's channels.
    positions: int
    amplitude: float = 1.0

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.positions, len(self.frequencies)

    def table(self, function: np.ufunc) -> Iterator[Floats]:
        """The cosines or the sines, some positions at a time."""
        step = _VALUES_PER_PIECE // len(self.frequencies)
        for start in range(0, self.positions, step):
            angles = np.outer(np.arange(start, min(start + step, self.positions)), self.frequencies)
            yield (self.amplitude * function(angles)).astype(np.float32)


def read_rotary(config: Config, head_size: int) -> Rotary:
    # transformers 5 merged rope_theta and rope_scaling into rope_parameters, and still lets rope_scaling win.
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    section = config.with_defaults(rope_parameters={}).section(key)
    inherited = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = section.with_defaults(**inherited, rope_type=section.values.get("type", "default"))
    rope.require("partial_rotary_factor", 1)
    kind = rope.choice("rope_type", ("default", "linear", "yarn"))
    frequencies = rope.number("rope_theta", above=1) ** -(np.arange(0, head_size, 2) / head_size)
    positions = config.count("max_position_embeddings", at_most=MAX_POSITIONS)
    if kind == "yarn":
        key = "original_max_position_embeddings"
        trained = (config if config.has(key) else rope.with_defaults(**{key: positions})).count(
            key, at_most=MAX_POSITIONS
        )
        return _yarn(rope, frequencies, trained, positions)
    return Rotary(frequencies / rope.number("factor") if kind == "linear" else frequencies, positions)


def _yarn(rope: Config, frequencies: NDArray[np.float64], trained: int, positions: int) -> Rotary:
    """Slows the pairs that turn rarely within the trained context, keeps those that turn often, and blends between."""
    factor = positions / trained if rope.is_null("factor") else rope.number("factor")
    if trained * factor > MAX_POSITIONS:
        raise ModelError(f"{rope.path}: a rotary factor of {factor:g} gives more than {MAX_POSITIONS} positions")
    truncate = rope.flag("truncate") or "truncate" not in rope.values
    # transformers takes a 0 in any of these for an absent key.
    rope = replace(
        rope, values={key: value for key, value in rope.values.items() if value or key == "attention_factor"}
    )
    rope = rope.with_defaults(beta_fast=32, beta_slow=1, attention_factor=_yarn_amplitude(rope, factor))
    pairs = len(frequencies)
    first, last = (
        pairs * math.log(trained / (2 * math.pi * rope.number(turns)), rope.number("rope_theta"))
        for turns in ("beta_fast", "beta_slow")
    )
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((np.arange(pairs) - first) / (last - first or 0.001)).clip(0, 1)
    blended = frequencies * (1 - slowed + slowed / factor)
    return Rotary(blended, max(positions, int(trained * factor)), rope.number("attention_factor"))


def _yarn_amplitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.has("mscale") and rope.has("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
