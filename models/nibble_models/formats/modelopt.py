"""NVIDIA's Model Optimizer: NVFP4, MXFP4 and FP8, which may differ from one module to the next."""

from ..checkpoint import Checkpoint
from ..config import Config
from ..conversions import Inexact
from ..errors import ModelError
from ..matrix import Matrix
from .format import Format, Shape
from .fp4 import MXFP4_BLOCK_SIZE, NVFP4_BLOCK_SIZE, read_global_scales, read_mxfp4, read_nvfp4
from .fp8 import SCALE_TYPES, fp8_matrix
from .tiles import ROW, WHOLE, Tile, read_tiles

# By `quant_algo`: the tile that shares a scale.
_FP4: dict[str, Tile] = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), (1, NVFP4_BLOCK_SIZE)),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), (1, MXFP4_BLOCK_SIZE)),
}
_FP8: dict[str, Tile] = {"fp8": WHOLE, "fp8_per_channel_per_token": ROW, "fp8_pb_wo": (128, 128), "mxfp8": (1, 32)}
_WEIGHTS_ONLY = {"w4a16_nvfp4", "w4a16_mxfp4", "fp8_pb_wo"}


class ModelOpt(Format):
    def __init__(self, settings: Config) -> None:
        if settings.has("quantization"):  # As hf_quant_config.json has them.
            settings = settings.section("quantization")
        layers = [settings] if settings.has("quant_algo") else []  # Without one, only the cache is quantized.
        if settings.values.get("quant_algo") == "MIXED_PRECISION":
            table = settings.section("quantized_layers")
            layers = [table.section(module) for module in table.values]
        tiles = dict(map(_algorithm, layers))
        self._fp4 = {tile[1] for name, tile in tiles.items() if name in _FP4}
        self._fp8 = [tile for name, tile in tiles.items() if name in _FP8]
        self.quantizes_activations = not _WEIGHTS_ONLY.issuperset(tiles)

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.type_of(name) in ("U8", "F8_E4M3") or f"{name}_scale" in checkpoint

    def read(self, checkpoint: Checkpoint, name: str, shape: Shape) -> Matrix | Inexact:
        scales, smoothing = f"{name}_scale", f"{name.removesuffix('.weight')}.pre_quant_scale"
        if smoothing in checkpoint and (checkpoint.floats(smoothing, shape[-1]).read() != 1).any():
            raise ModelError(f"tensor {smoothing} scales the inputs (AWQ or SmoothQuant), which is not supported")
        if self._fp8 and not (self._fp4 and checkpoint.type_of(name) == "U8"):
            codes = checkpoint.take(name, ["F8_E4M3"], shape)
            return fp8_matrix(codes, read_tiles(checkpoint, scales, shape, self._fp8, SCALE_TYPES), shape)
        if not self._fp4:
            raise ModelError(f"tensor {name} is quantized, but the settings have no quant_algo that says how")
        codes = checkpoint.integers(name, "U8", *shape[:-1], shape[-1] // 2)
        is_mx = checkpoint.header(scales).shape[-1:] == [shape[-1] // MXFP4_BLOCK_SIZE]
        if NVFP4_BLOCK_SIZE not in self._fp4 or (is_mx and MXFP4_BLOCK_SIZE in self._fp4):
            return read_mxfp4(checkpoint, codes, scales, shape)
        return read_nvfp4(checkpoint, codes, scales, shape, read_global_scales(checkpoint, f"{name}_scale_2", shape))


def _algorithm(settings: Config) -> tuple[str, Tile]:
    name = settings.choice("quant_algo", _FP4 | _FP8)
    tile = (_FP4 | _FP8)[name]
    if name == "fp8_pb_wo" and settings.has("group_size"):
        return name, (settings.count("group_size"),) * 2
    if tile not in (WHOLE, ROW):
        settings.require("group_size", tile[1])
    return name, tile
