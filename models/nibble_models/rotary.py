"""Rotary position embeddings: a config's settings, as the tables that attention takes."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .config import Config
from .quantized import Floats


@dataclass(frozen=True)
class Rotary:
    frequencies: NDArray[np.float64]  # Radians per position, for each pair of a head's channels.
    positions: int
    amplitude: float = 1.0

    def tables(self) -> dict[str, Floats]:
        angles = np.outer(np.arange(self.positions), self.frequencies)
        return {f.__name__: (self.amplitude * f(angles)).astype(np.float32) for f in (np.cos, np.sin)}


def read_rotary(config: Config, head_size: int) -> Rotary:
    # transformers 5 merged rope_theta and rope_scaling into rope_parameters, and still lets rope_scaling win.
    section = next((config.section(key) for key in ("rope_scaling", "rope_parameters") if config.has(key)), config)
    inherited = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    unnamed = None if section.has("factor") else "default"  # A factor must say what it is for.
    rope = section.with_defaults(**inherited, rope_type=section.values.get("type", unnamed))
    rope.require("partial_rotary_factor", 1)
    kind = rope.choice("rope_type", ("default", "linear", "yarn"))
    frequencies = rope.number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    positions = config.count("max_position_embeddings")
    if kind == "yarn":
        return _yarn(rope, frequencies, positions)
    return Rotary(frequencies / rope.number("factor") if kind == "linear" else frequencies, positions)


def _yarn(rope: Config, frequencies: NDArray[np.float64], positions: int) -> Rotary:
    """Slows the pairs that turn rarely within the trained context, keeps those that turn often, and blends between."""
    rope.require("mscale", None)
    rope.require("mscale_all_dim", None)
    factor = rope.number("factor")
    rope = rope.with_defaults(
        beta_fast=32,
        beta_slow=1,
        truncate=True,
        original_max_position_embeddings=positions,
        attention_factor=1 + 0.1 * math.log(max(factor, 1)),
    )
    trained, pairs = rope.count("original_max_position_embeddings"), len(frequencies)
    first, last = (
        pairs * math.log(trained / (2 * math.pi * rope.number(turns)), rope.number("rope_theta"))
        for turns in ("beta_fast", "beta_slow")
    )
    if rope.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((np.arange(pairs) - first) / (last - first or 0.001)).clip(0, 1)
    blended = frequencies * (1 - slowed + slowed / factor)
    return Rotary(blended, max(positions, int(trained * factor)), rope.number("attention_factor"))
