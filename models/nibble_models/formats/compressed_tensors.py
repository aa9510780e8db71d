"""compressed-tensors, which llm-compressor writes: integers of 1 to 8 bits, FP8, NVFP4 and MXFP4."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import FLOAT_TYPES, Checkpoint, Tensor
from ..config import Config
from ..conversions import Inexact
from ..errors import ModelError
from ..matrix import Indices, Matrix
from ..quantized import Bytes, Quantized, pack
from .format import Format, Shape, flat
from .fp4 import MXFP4_BLOCK_SIZE, NVFP4_BLOCK_SIZE, read_global_scales, read_mxfp4, read_nvfp4
from .fp8 import FP8_TYPES, SCALE_TYPES, fp8_matrix
from .integers import block_size_for, codes_in, integer_form
from .tiles import ROW, WHOLE, Tile, Tiles, fits, read_tile, read_tiles

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    *("mixed-precision", "dense"),
)


@dataclass(frozen=True)
class _Scheme:
    """How one of the config's groups quantizes weights."""

    targets: list[re.Pattern[str]]
    is_float: bool
    bits: int
    tile: Tile
    symmetric: bool
    has_order: bool

    def fits(self, codes: Tensor, scales: Tensor, shape: Shape) -> bool:
        k, words = shape[-1], codes.shape[-1:]
        if self.is_float:
            fit = codes.type_name in (FP8_TYPES if self.bits == 8 else ["U8"])
        else:
            fit = codes.type_name == "I8" or any(words == [_words(k, self.bits, x)] for x in (False, True))
        return fit and fits(scales, shape, self.tile)


class CompressedTensors(Format):
    def __init__(self, settings: Config) -> None:
        _require_plain_matrices(settings)
        table = settings.with_defaults(config_groups={}).section("config_groups")
        groups = [table.section(name) for name in table.values]
        for each in (settings, *groups):
            each.with_defaults(format="dense").choice("format", _FORMATS)
        self._schemes = [_scheme(group) for group in groups if group.has("weights")]
        self.quantizes_activations = settings.has("kv_cache_scheme") or any(
            group.has("input_activations") or group.has("output_activations") for group in groups
        )

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        has_parts = f"{name}_packed" in checkpoint or f"{name}_scale" in checkpoint
        return has_parts or checkpoint.type_of(name) in ("I8", *FP8_TYPES)

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix | Inexact:
        codes, scales = name if name in checkpoint else f"{name}_packed", f"{name}_scale"
        scheme = self._scheme_of(checkpoint.header(codes), checkpoint.header(scales), shape)
        _require_consistent(checkpoint, name, shape, scheme)
        if not scheme.is_float:
            return _read_integers(checkpoint, name, shape, scheme)
        if f"{name}_zero_point" in checkpoint:  # Early releases saved zeros.
            zeros = read_tiles(checkpoint, f"{name}_zero_point", shape, [scheme.tile], (*FP8_TYPES, *FLOAT_TYPES))
            if zeros.tensor.read().any():
                raise ModelError(f"tensor {zeros.tensor.name} is not zero, which only integers support")
        if scheme.bits == 8:
            values = checkpoint.take(name, FP8_TYPES, shape)
            return fp8_matrix(values, read_tiles(checkpoint, scales, shape, [scheme.tile], SCALE_TYPES), shape)
        pairs = checkpoint.integers(f"{name}_packed", "U8", *shape[:-1], shape[-1] // 2)
        if scheme.tile[1] == MXFP4_BLOCK_SIZE:
            return read_mxfp4(checkpoint, pairs, scales, shape)
        factors = read_global_scales(checkpoint, f"{name}_global_scale", shape, divides=True)
        return read_nvfp4(checkpoint, pairs, scales, shape, factors)

    def _scheme_of(self, codes: Tensor, scales: Tensor, shape: Shape) -> _Scheme:
        """One that the tensors fit, and that names the module if any does: others go by classes that are not saved."""
        if not self._schemes:
            raise ModelError(f"tensor {codes.name} is quantized, but none of config_groups has weights")
        module = codes.name.rpartition(".")[0]
        ranked = sorted(self._schemes, key=lambda scheme: _rank(scheme, module)) if self._schemes[1:] else self._schemes
        return next((scheme for scheme in ranked if scheme.fits(codes, scales, shape)), ranked[0])


def _rank(scheme: _Scheme, module: str) -> tuple[bool, bool]:
    return not any(x.match(module) for x in scheme.targets), not any(x.match("Linear") for x in scheme.targets)


def _require_plain_matrices(settings: Config) -> None:
    def optional(config: Config, key: str) -> Config:
        return config.with_defaults(**{key: {}}).section(key)

    if (form := optional(settings, "sparsity_config").values.get("format")) not in (None, "dense"):
        raise ModelError(f"{settings.path}: sparsity compression (sparsity_config, {form}) is not supported")
    if settings.values.get("moe_sparsity_config"):
        raise ModelError(f"{settings.path}: experts pruned by layer (moe_sparsity_config) are not supported")
    transforms = optional(optional(settings, "transform_config"), "config_groups")
    for name in transforms.values:
        places = transforms.section(name).values.get("apply") or []
        for place in places if isinstance(places, list) else [places]:
            if not isinstance(place, dict) or place.get("location") not in ("weight_input", "weight_output"):
                raise ModelError(f"{settings.path}: transform_config has a rotation, {name}, that is not fused")


def _scheme(group: Config) -> _Scheme:
    weights = group.section("weights").with_defaults(num_bits=8, type="int", symmetric=True)
    size = weights.values.get("group_size")
    weights = weights.with_defaults(strategy="tensor" if size is None else "channel" if size == -1 else "group")
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    tile = {"tensor": WHOLE, "channel": ROW}.get(strategy) or (
        read_tile(weights, "block_structure") if strategy == "block" else (1, weights.count("group_size"))
    )
    is_float, bits = weights.choice("type", ("int", "float")) == "float", weights.count("num_bits", at_most=8)
    if is_float and bits != 8 and (bits, tile) not in ((4, (1, NVFP4_BLOCK_SIZE)), (4, (1, MXFP4_BLOCK_SIZE))):
        raise ModelError(f"{group.path}: floats must have num_bits 8, or 4 with a group_size of 16 or 32")
    try:
        names = group.values.get("targets") or []
        targets = [re.compile(x[3:] if x.startswith("re:") else f"{re.escape(x)}$") for x in names]
    except (re.error, AttributeError, TypeError) as error:
        raise ModelError(f"{group.path}: targets must be a list of names and patterns: {error}") from error
    has_order = weights.values.get("actorder") in (True, "group", "dynamic")
    return _Scheme(targets, is_float, bits, tile, weights.flag("symmetric"), has_order)


def _require_consistent(checkpoint: Checkpoint, name: str, shape: Shape, scheme: _Scheme) -> None:
    if f"{name}_shape" in checkpoint or checkpoint.type_of(f"{name}_packed") == "I32":
        stated = checkpoint.take(f"{name}_shape", ("I64", "I32"), [len(shape)])
        if stated.read().tolist() != list(shape):
            raise ModelError(f"tensor {stated.name} holds {stated.read().tolist()}, but config.json implies {[*shape]}")
    if scheme.has_order or f"{name}_g_idx" in checkpoint:
        order = checkpoint.take(f"{name}_g_idx", ("I32", "I64"), shape[-1:]).read()
        if (order != -1).any() and (order != np.arange(shape[-1]) // scheme.tile[1]).any():  # -1 is for unset.
            raise ModelError(
                f"tensor {name}_g_idx reorders the groups (actorder=group), which QMoE cannot express: "
                "use a checkpoint made with actorder=weight"
            )


def _read_integers(checkpoint: Checkpoint, name: str, shape: Shape, scheme: _Scheme) -> Matrix:
    k, bits, is_packed = shape[-1], scheme.bits, name not in checkpoint
    scales = read_tiles(checkpoint, f"{name}_scale", shape, [scheme.tile], (*FLOAT_TYPES, "F8_E4M3"))
    size = block_size_for(scales.tensor.name, scheme.tile[1], k)
    # Earlier releases kept each code within one word.
    is_padded = is_packed and checkpoint.header(f"{name}_packed").shape[-1:] == [_words(k, bits, True)]
    if is_packed:
        stored = checkpoint.integers(f"{name}_packed", "I32", *shape[:-1], _words(k, bits, is_padded))
    else:
        stored = checkpoint.integers(name, "I8", *shape)
    read_zeros = None
    if not scheme.symmetric or f"{name}_zero_point" in checkpoint:
        read_zeros = _zeros_reader(checkpoint, f"{name}_zero_point", scales, size, bits, is_padded)
    form, shift = integer_form(bits, size, read_zeros is not None)

    def read(rows: Indices) -> Quantized:
        found, factors = stored.rows(rows, stored.shape[-1]), scales.at(rows, size)
        if is_packed and bits == form.bits:
            codes = found.view(np.uint8)
        else:
            unpacked = _codes(found, bits, is_padded)[:, :k] if is_packed else _unsigned(found, bits, stored.name)
            codes = pack(unpacked + shift, form.bits)
        with np.errstate(over="ignore"):
            scales.require_finite(np.abs(factors).max() * 2**bits)
        return Quantized(form.bits, codes, factors, read_zeros(rows) + shift if read_zeros else None)

    return Matrix(flat(shape), form, read)


def _zeros_reader(
    checkpoint: Checkpoint, name: str, scales: Tiles, block_size: int, bits: int, is_padded: bool
) -> Callable[[Indices], Bytes]:
    """Those of rows and groups are packed along the outputs, if the codes are packed."""
    (*stack, n, k), tile = scales.shape, scales.tile
    if checkpoint.header(name).type_name != "I32":
        zeros = read_tiles(checkpoint, name, scales.shape, [tile], ["I8"])
        return lambda rows: _unsigned(zeros.at(rows, block_size), bits, name)
    words, groups = _words(n, bits, is_padded), -(-k // tile[1])
    stored = checkpoint.integers(name, "I32", *stack, words, groups)

    def read(rows: Indices) -> Bytes:
        owners, places = np.unique(rows // n, return_inverse=True)
        found = _codes(stored.rows(owners, words * groups).reshape(-1, words, groups).swapaxes(1, 2), bits, is_padded)
        return np.asarray(found[places, :, rows % n][:, np.arange(0, k, block_size) // tile[1]])

    return read


def _words(count: int, bits: int, is_padded: bool) -> int:
    return -(-count // (32 // bits)) if is_padded else -(-count * bits // 32)


def _codes(words: NDArray[Any], bits: int, is_padded: bool) -> Bytes:
    if not is_padded or 32 % bits == 0:
        return codes_in(words, bits)
    return codes_in(words[..., None], bits)[..., : 32 // bits].reshape(*words.shape[:-1], -1)


def _unsigned(values: NDArray[np.int8], bits: int, name: str) -> Bytes:
    found = values.view(np.uint8) + np.uint8(1 << (bits - 1))
    if found.max() >= 1 << bits:
        raise ModelError(f"tensor {name} holds values that do not fit its num_bits, {bits}")
    return found
