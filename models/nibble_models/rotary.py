"""Rotary position embeddings: a config's settings, as the angles that attention turns by."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .config import MAX_POSITIONS, Config
from .errors import ModelError
from .matrix import Indices
from .quantize import BLOCK_SIZE

# Among the settings, an array with a divisor for each frequency. That is how a GGUF file has the `llama3` type.
DIVISORS = "divisors"
_CHANNELS_PER_STEP = 16  # GroupQueryAttention rotates a multiple of this.


@dataclass(frozen=True, eq=False)
class Rotary:
    """Attention rotates a head's leading channels, each of their first half with one of their second."""

    frequencies: NDArray[np.float64]  # Radians per position, for each pair.
    positions: int
    amplitude: float = 1.0
    order: Indices | None = None  # A head's channels as attention needs them, where the checkpoint's differ.

    def factors(self) -> tuple[NDArray[np.complex128], NDArray[np.complex128]]:
        """The turns of every so many positions, and those of the first so many. Their products are all the turns."""
        step = 1 << (self.positions.bit_length() // 2)
        coarse, fine = (np.outer(x, self.frequencies) for x in (range(0, self.positions, step), range(step)))
        return np.exp(1j * coarse), np.exp(1j * fine) * np.complex128(self.amplitude)

    def interleaved(self) -> "Rotary":
        """For heads whose neighbouring channels are the pairs."""
        return replace(self, order=np.arange(2 * len(self.frequencies)).reshape(-1, 2).T.reshape(-1))


def rope_settings(config: Config) -> Config:
    # transformers 5 merged rope_theta and rope_scaling into rope_parameters, and still lets rope_scaling win.
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    section = config.with_defaults(rope_parameters={}).section(key)
    inherited = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return section.with_defaults(**inherited, rope_type=section.values.get("type", "default"))


def read_rotary(config: Config, head_size: int, may_be_partial: bool = False) -> Rotary:
    rope = rope_settings(config).with_defaults(partial_rotary_factor=1)
    kind = rope.choice("rope_type", ("default", "linear", "yarn", "llama3", "proportional"))
    positions = config.count("max_position_embeddings", at_most=MAX_POSITIONS)
    if not may_be_partial and kind != "proportional":
        rope.require("partial_rotary_factor", 1)
    size = int(head_size * rope.number("partial_rotary_factor"))
    if not 0 < size <= head_size or (size % _CHANNELS_PER_STEP and kind != "proportional"):
        raise ModelError(f"{config.path}: {size} of a head's {head_size} channels rotate, not a multiple of 16 of them")
    if kind == "proportional":
        return _proportional(rope.with_defaults(factor=1), head_size, size // 2, positions)
    frequencies = rope.number("rope_theta", above=1) ** -(np.arange(0, size, 2) / size)
    if isinstance(divisors := rope.values.get(DIVISORS), np.ndarray):
        frequencies /= divisors
    if kind in ("default", "linear"):
        return Rotary(frequencies / rope.number("factor") if kind == "linear" else frequencies, positions)
    key = "original_max_position_embeddings"
    trained = (config if config.has(key) else rope.with_defaults(**{key: positions})).count(key, at_most=MAX_POSITIONS)
    return (_yarn if kind == "yarn" else _llama3)(rope, frequencies, trained, positions)


def _proportional(rope: Config, head_size: int, turning: int, positions: int) -> Rotary:
    """Each channel of a head's first half is paired with one of its second, and only the first pairs turn.

    Those move to the front, in whole blocks of a matrix, so that the tables need no columns for the others.
    """
    half = head_size // 2
    pairs = half if half % BLOCK_SIZE else min(turning + -turning % BLOCK_SIZE, half)
    frequencies = rope.number("rope_theta", above=1) ** -(np.arange(pairs) / half) / rope.number("factor")
    frequencies[turning:] = 0
    order = np.r_[:pairs, half : half + pairs, pairs:half, half + pairs : head_size]
    return Rotary(frequencies, positions, order=order)


def _llama3(rope: Config, frequencies: NDArray[np.float64], trained: int, positions: int) -> Rotary:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor", above=low)
    kept = ((trained * frequencies / (2 * math.pi) - low) / (high - low)).clip(0, 1)
    return Rotary(frequencies * (kept + (1 - kept) / rope.number("factor")), positions)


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
