"""The formats of quantized safetensors checkpoints, each one a class that is made from the quantizer's settings."""

from collections.abc import Callable

from ..config import Config
from ..packed import PACKING_METHODS, read_packing
from ..quantizer_settings import find_settings
from .compressed_tensors import CompressedTensors
from .format import Format
from .fp4 import Mxfp4
from .fp8 import Fp8
from .gptq import Gptq
from .mlx import Mlx
from .modelopt import ModelOpt

# By `quant_method`.
_FORMATS: dict[str, Callable[[Config], Format]] = {
    "compressed-tensors": CompressedTensors,
    **dict.fromkeys(("fp8", "fbgemm_fp8"), Fp8),
    "mlx": Mlx,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), ModelOpt),
    "mxfp4": lambda _settings: Mxfp4(),
}


def read_format(config: Config) -> Format | None:
    """None for a checkpoint of floats."""
    if (settings := find_settings(config)) is None:
        return None
    method = settings.choice("quant_method", (*PACKING_METHODS, *_FORMATS))
    return Gptq(read_packing(config)) if method in PACKING_METHODS else _FORMATS[method](settings)
