"""Reads the matrices of GPTQ, AWQ and AutoRound checkpoints, keeping their codes, scales and zero points."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .checkpoint import Checkpoint
from .config import Config
from .errors import ModelError
from .quantized import Bytes, Quantized, pack, unpack

_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 16, 128
_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in its word each of eight channels is.


class Layout(Enum):
    GPTQ_V1 = auto()  # Codes packed along the inputs; zero points stored less one.
    GPTQ_V2 = auto()  # The same, with the zero points as they are.
    AWQ = auto()  # Codes packed along the outputs.


_GPTQ_FORMATS = {"gptq": Layout.GPTQ_V1, "gptq_v2": Layout.GPTQ_V2}
_AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": Layout.GPTQ_V1,
    "auto_round:gptq": Layout.GPTQ_V1,
    "auto_round": Layout.GPTQ_V2,
    "auto_round:gptqmodel": Layout.GPTQ_V2,
    "auto_round:auto_awq": Layout.AWQ,
    "auto_round:awq": Layout.AWQ,
}


@dataclass(frozen=True)
class Packing:
    layout: Layout
    group_size: int | None  # None for one group to a row.
    symmetric: bool
    act_order: bool
    zeros_borrow: bool  # GPTQModel takes the ones off a whole word of zero points in one subtraction.


def read_packing(config: Config) -> Packing | None:
    """None for a checkpoint of floats or MXFP4."""
    separate = config.path.with_name("quantize_config.json")
    if config.has("quantization_config"):
        settings = config.section("quantization_config")
    elif separate.exists():  # AutoGPTQ's own place for them.
        settings = Config.read(separate).with_defaults(quant_method="gptq")
    else:
        return None
    method = settings.choice("quant_method", ("gptq", "awq", "auto-round", "intel/auto-round", "mxfp4"))
    if method == "mxfp4":
        return None
    writer = str(settings.values.get("meta")).lower()
    return Packing(
        _layout(method, settings),
        group_size=None if settings.values.get("group_size") == -1 else settings.count("group_size"),
        symmetric=settings.flag("sym"),
        act_order=settings.flag("desc_act") and not settings.flag("static_groups"),
        zeros_borrow="gptqmodel" in writer,
    )


def _layout(method: str, settings: Config) -> Layout:
    for key in ("rotation", "rotation_config", "hadamard_config"):  # These transform the activations too.
        settings.require(key, None)
    if settings.has("act_bits") and settings.count("act_bits") < 16:
        raise ModelError(f"{settings.path}: quantized activations (act_bits) are not supported")
    if method == "awq":
        settings.with_defaults(version="gemm").choice("version", ("gemm",))
        return Layout.AWQ
    if method == "gptq":
        settings.require("is_marlin_format", False)
        key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
        return _GPTQ_FORMATS[settings.with_defaults(format="gptq").choice(key, _GPTQ_FORMATS)]
    settings.require("data_type", "int")
    key = "backend" if settings.has("backend") and not settings.has("packing_format") else "packing_format"
    return _AUTO_ROUND_FORMATS[settings.choice(key, _AUTO_ROUND_FORMATS)]


def read_packed(checkpoint: Checkpoint, packing: Packing, module: str, n: int, k: int) -> Quantized:
    """The width and the group size come from the shapes, since a config can override them module by module."""
    bits = _bits(checkpoint, f"{module}.qweight", packing.layout, n, k)
    group_size = _group_size(checkpoint, f"{module}.scales", packing, k)
    _require_groups_in_order(checkpoint, f"{module}.g_idx", packing, group_size, k)
    groups, words = -(-k // group_size), -(-n * bits // 32)
    scales = checkpoint.take(f"{module}.scales", groups, n)
    stored_zeros = checkpoint.take_integers(f"{module}.qzeros", "I32", groups, words)
    if packing.layout is Layout.AWQ:
        codes = _awq_codes(checkpoint.take_integers(f"{module}.qweight", "I32", k, words)).T
        zeros = _awq_codes(stored_zeros)
    else:
        codes = _codes(checkpoint.take_integers(f"{module}.qweight", "I32", k * bits // 32, n).T, bits)
        zeros = _gptq_zeros(stored_zeros, bits, packing, f"{module}.qzeros")[:, :n]

    # The operators take powers of two that divide a row. Any other group becomes several blocks with one scale.
    block_size = math.gcd(group_size, k, _MAX_BLOCK_SIZE)
    if block_size < _MIN_BLOCK_SIZE:
        raise ModelError(f"tensor {module}.scales has groups of {group_size}, not a multiple of {_MIN_BLOCK_SIZE}")
    group_of_block = np.arange(0, k, block_size) // group_size
    width = 4 if bits <= 4 else 8
    shift = np.uint8((1 << (width - 1)) - (1 << (bits - 1)))  # Keeps symmetric codes symmetric at the wider width.
    offsets = {int(zeros.min()) - (1 << (bits - 1)), int(zeros.max()) - (1 << (bits - 1))}
    if packing.symmetric and offsets in ({-1}, {1}):
        raise ModelError(f"tensor {module}.qzeros is off by one for sym=true: the config confuses gptq and gptq_v2")
    zero_points = None if offsets == {0} else zeros[group_of_block].T + shift
    return Quantized(width, pack(codes + shift, width), scales[group_of_block].T, zero_points)


def _bits(checkpoint: Checkpoint, name: str, layout: Layout, n: int, k: int) -> int:
    bits, rest = divmod(32 * math.prod(checkpoint.shape(name)), n * k)
    if rest or bits not in ((4,) if layout is Layout.AWQ else range(2, 9)):
        widths = "4" if layout is Layout.AWQ else "2 to 8"
        raise ModelError(f"tensor {name} has shape {checkpoint.shape(name)}: not {n} by {k} codes of {widths} bits")
    return bits


def _group_size(checkpoint: Checkpoint, name: str, packing: Packing, k: int) -> int:
    """The config's if the scales fit it, else the whole row or the one power of two that they fit."""
    expected = packing.group_size or k
    candidates = (expected, k, *(1 << power for power in range(k.bit_length())))
    return next((size for size in candidates if [-(-k // size)] == checkpoint.shape(name)[:1]), expected)


def _require_groups_in_order(checkpoint: Checkpoint, name: str, packing: Packing, group_size: int, k: int) -> None:
    if name not in checkpoint and not packing.act_order:
        return
    # Each expert has an order of its own, and QMoE gives all experts the same input.
    if not np.array_equal(checkpoint.take_integers(name, "I32", k), np.arange(k) // group_size):
        raise ModelError(
            f"tensor {name} reorders the groups (act-order, desc_act), which QMoE cannot express: "
            "use a checkpoint made with desc_act=false or static_groups=true"
        )


def _codes(words: NDArray[Any], bits: int) -> Bytes:
    return unpack(np.ascontiguousarray(words).view(np.uint8), bits)


def _awq_codes(words: NDArray[Any]) -> Bytes:
    return _codes(words, 4).reshape(len(words), -1, 8)[..., _AWQ_POSITIONS].reshape(len(words), -1)


def _gptq_zeros(words: NDArray[Any], bits: int, packing: Packing, name: str) -> Bytes:
    zeros = _codes(words, bits)
    if packing.layout is Layout.GPTQ_V2:
        return zeros
    if zeros.max() < (1 << bits) - 1:
        return zeros + np.uint8(1)
    # A zero point of 0 was stored as -1. What that did to the others in its word depends on who wrote it.
    if packing.zeros_borrow and 32 % bits == 0:
        return _codes(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)
    raise ModelError(f"tensor {name} holds a zero point that the GPTQ v1 format cannot store: use a gptq_v2 checkpoint")
