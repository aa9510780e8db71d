"""The formats of quantized safetensors checkpoints, each one a class that is made from the quantizer's settings."""

from collections.abc import Callable

from ..config import Config
from .compressed_tensors import CompressedTensors
from .format import Format
from .fp4 import Mxfp4
from .fp8 import Fp8
from .gptq import Gptq
from .mlx import Mlx
from .modelopt import ModelOpt

# By `quant_method`.
_FORMATS: dict[str, Callable[[Config], Format]] = {
    **dict.fromkeys(("gptq", "awq", "auto-round", "intel/auto-round"), Gptq),
    "compressed-tensors": CompressedTensors,
    **dict.fromkeys(("fp8", "fbgemm_fp8"), Fp8),
    "mlx": Mlx,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), ModelOpt),
    "mxfp4": lambda _settings: Mxfp4(),
}
# Where AutoGPTQ, AutoAWQ and ModelOpt keep the settings, for a config.json that lacks them.
QUANTIZER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


def read_format(config: Config) -> Format | None:
    """None for a checkpoint of floats."""
    settings = _find_settings(config)
    if settings is None:
        return None
    is_modelopt = settings.has("quant_algo") or settings.has("producer")
    settings = settings.with_defaults(quant_method="modelopt" if is_modelopt else settings.values.get("method"))
    return _FORMATS[settings.choice("quant_method", _FORMATS)](settings)


def _find_settings(config: Config) -> Config | None:
    if config.has("quantization"):  # It wins, since a checkpoint that MLX converted may still have its source's.
        return config.section("quantization").with_defaults(quant_method="mlx")
    for each in (config, *([config.section("text_config")] if config.has("text_config") else [])):
        for key in filter(each.has, ("quantization_config", "compression_config")):
            return each.section(key)
    for path in map(config.path.with_name, QUANTIZER_FILES):
        if path.exists():
            settings = Config.read(path)
            if settings.has("quantization"):
                return settings.with_defaults(quant_method="modelopt")
            method = settings.values.get("method") or ("awq" if settings.has("w_bit") else "gptq")
            return settings.with_defaults(quant_method=method, group_size=settings.values.get("q_group_size", -1))
    return None
