"""The families that can be exported, each in a file that turns its config.json into a `Decoder`."""

from dataclasses import replace

from ..config import Config
from ..errors import ModelError
from . import (
    deepseek_v2,
    deepseek_v3,
    ernie4_5_moe,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granitemoe,
    granitemoehybrid,
    lfm2_moe,
    llama,
    minimax_m2,
    mixtral,
    nemotron_h,
    olmoe,
    qwen2_moe,
    qwen3,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from .family import Family

__all__ = ["FAMILIES", "Family", "family_of"]

# By the `model_type` of config.json.
FAMILIES = {
    "deepseek_v2": deepseek_v2.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "ernie4_5_moe": ernie4_5_moe.FAMILY,
    "gemma4": replace(gemma4.FAMILY, is_multimodal=True),
    "gemma4_text": gemma4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "granitemoehybrid": granitemoehybrid.FAMILY,
    "lfm2_moe": lfm2_moe.FAMILY,
    "llama": llama.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "mixtral": mixtral.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen2_moe": qwen2_moe.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5_moe": replace(qwen3_5_moe.FAMILY, is_multimodal=True),
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
}
_ADVICE = (
    "Try onnxruntime-genai's builder (python -m onnxruntime_genai.models.builder -p int4), whose folders Nibble runs"
)


def family_of(config: Config) -> Family:
    model_type = str(config.values.get("model_type"))
    if model_type not in FAMILIES:
        raise ModelError(f"{config.path}: cannot export model_type {model_type}, only {', '.join(FAMILIES)}. {_ADVICE}")
    return FAMILIES[model_type]
