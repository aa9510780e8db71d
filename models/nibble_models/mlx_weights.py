"""The layout in which mlx-lm saves a model, quantized or not."""

from functools import cached_property

import numpy as np

from .config import Config
from .errors import ModelError
from .quantized import Floats
from .split_weights import SplitWeights

# What mlx-vlm keeps of a model's other parts.
OTHER_PARTS = ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio.")
_RENAMES = {
    r"^language_model\.": "",
    r"\.(switch_mlp|experts\.switch_glu)\.": ".experts.",
    r"\.experts\.fc1\.": ".experts.up_proj.",
    r"\.experts\.fc2\.": ".experts.down_proj.",
}
# The families whose exports were compared with mlx-lm, and their own renames.
_FAMILIES: dict[str, dict[str, str]] = {
    **{name: {} for name in ("llama", "mixtral", "olmoe", "gpt_oss", "granitemoe", "nemotron_h", "minimax_m2")},
    **{name: {} for name in ("qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "gemma4", "gemma4_text")},
    **{name: {} for name in ("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "ernie4_5_moe")},
    "granitemoehybrid": {r"\.mlp\.down_proj\.": ".shared_mlp.output_linear.", r"\.mlp\.": ".shared_mlp."},
    "lfm2_moe": {rf"(?<=feed_forward\.){x}_proj": f"w{i}" for i, x in enumerate(("gate", "down", "up"), 1)},
}


def mlx_renames(config: Config) -> dict[str, str]:
    model_type = str(config.values.get("model_type"))
    if model_type not in _FAMILIES:
        raise ModelError(f"{config.path}: MLX's layout of {model_type} is not known: export the original checkpoint")
    return _RENAMES | _FAMILIES[model_type]


class MlxWeights(SplitWeights):
    def floats(self, name: str, *shape: int) -> Floats:
        if len(shape) == 3 and self._has_taps_first:
            return super().floats(name, shape[0], shape[2], shape[1]).swapaxes(1, 2)
        if name.endswith("moe_statics.e_score_correction_bias") and not self.has(name):
            self.conversions.note("MLX dropped the bias on this model's choice of experts, so the export has none")
            return np.zeros(shape, np.float32)
        return super().floats(name, *shape)

    def factors(self, name: str, size: int, offset: float = 0.0) -> Floats:
        return super().factors(name, size, 0 if self._has_taps_first else offset)

    @cached_property
    def _has_taps_first(self) -> bool:
        """mlx-lm turns the convolutions when it adds the offset into the norms, and tells by them that it has."""
        return any(
            name.endswith(("conv1d.weight", "conv.weight")) and tensor.shape[2:] == [1]
            for name, tensor in self._checkpoint.items()
        )
