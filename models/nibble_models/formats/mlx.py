"""MLX: each row is a stream of bits in words of 32, with `scales`, and with `biases` if the mode is affine."""

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..config import Config
from ..conversions import Inexact
from ..errors import ModelError
from ..matrix import Indices, Matrix
from ..quantized import Floats
from .affine import affine_matrix
from .format import Format, Shape, flat
from .fp4 import read_global_scales, read_mxfp4, read_nvfp4
from .fp8 import read_mxfp8
from .integers import codes_in
from .tiles import read_tiles

# The widths and the group sizes of each.
_MODES = {
    "affine": ((4, 1, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "nvfp4": ((4,), (16,)),
    "mxfp8": ((8,), (32,)),
}
_NVFP4_RANGE = 6 * 448  # MLX's global scale is the largest weight: the largest code times the largest block scale.


class Mlx(Format):
    def __init__(self, settings: Config) -> None:
        self._own = {key: _scheme(settings.section(key)) for key, x in settings.values.items() if isinstance(x, dict)}
        self._schemes = list(dict.fromkeys([_scheme(settings), *self._own.values()]))

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        module = name.removesuffix(".weight")
        return module != name and (checkpoint.type_of(name) == "U32" or f"{module}.scales" in checkpoint)

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix | Inexact:
        module, k = name.removesuffix(".weight"), shape[-1]
        scales = f"{module}.scales"
        mode, bits, group_size = self._scheme_of(checkpoint.header(name), checkpoint.header(scales), k)
        if k % group_size or k * bits % 32:
            raise ModelError(f"tensor {name} has rows of {k}, which are not whole groups of {group_size}")
        codes = checkpoint.integers(name, "U32", *shape[:-1], k * bits // 32)
        if mode == "affine":
            return _read_affine(checkpoint, codes, module, shape, bits, group_size)
        if mode != "nvfp4":
            return (read_mxfp4 if mode == "mxfp4" else read_mxfp8)(checkpoint, codes, scales, shape)
        if f"{module}.global_scale" not in checkpoint:
            return read_nvfp4(checkpoint, codes, scales, shape)
        factors = read_global_scales(checkpoint, f"{module}.global_scale", shape) / np.float32(_NVFP4_RANGE)
        return read_nvfp4(checkpoint, codes, scales, shape, factors)

    def _scheme_of(self, codes: Tensor, scales: Tensor, k: int) -> tuple[str, int, int]:
        """The module's own. Else any that its tensors fit, since some writers list modules under other names."""
        found = scales.type_name != "U8", codes.shape[-1:], scales.shape[-1:]
        fitting = (x for x in self._schemes if found == (x[0] == "affine", [k * x[1] // 32], [k // x[2]]))
        return self._own.get(codes.name.removesuffix(".weight")) or next(fitting, self._schemes[0])


def _scheme(settings: Config) -> tuple[str, int, int]:
    mode = settings.with_defaults(mode="affine").choice("mode", _MODES)
    allowed = dict(zip(("bits", "group_size"), _MODES[mode], strict=True))
    settings = settings.with_defaults(**{key: sizes[0] for key, sizes in allowed.items()})
    for key, sizes in allowed.items():
        if settings.count(key) not in sizes:
            raise ModelError(f"{settings.path}: {key} = {settings.count(key)} is not one that MLX's {mode} mode has")
    return mode, settings.count("bits"), settings.count("group_size")


def _read_affine(checkpoint: Checkpoint, codes: Tensor, module: str, shape: Shape, bits: int, size: int) -> Inexact:
    scales, biases = (read_tiles(checkpoint, f"{module}.{part}", shape, [(1, size)]) for part in ("scales", "biases"))

    def read_groups(rows: Indices) -> tuple[Floats, Floats]:
        found = scales.at(rows, size), biases.at(rows, size)
        with np.errstate(over="ignore"):
            scales.require_finite(np.abs(found[0]).max() * 2**bits + np.abs(found[1]).max())
        return found

    return affine_matrix(
        f"MLX's {bits}-bit affine",
        bits + 16 * scales.tensor.dtype.itemsize / size,
        flat(shape),
        bits,
        size,
        lambda rows: codes_in(codes.rows(rows, codes.shape[-1]), bits),
        read_groups,
    )
