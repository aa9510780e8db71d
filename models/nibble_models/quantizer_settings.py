"""Finds the settings of the tool that quantized a checkpoint."""

from .config import Config

# Where AutoGPTQ, AutoAWQ and ModelOpt keep the settings, for a config.json that lacks them.
QUANTIZER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


def find_settings(config: Config) -> Config | None:
    """With their `quant_method`. None for a checkpoint of floats."""
    if (settings := _stated(config)) is None:
        return None
    is_modelopt = settings.has("quant_algo") or settings.has("producer")
    return settings.with_defaults(quant_method="modelopt" if is_modelopt else settings.values.get("method"))


def _stated(config: Config) -> Config | None:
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
