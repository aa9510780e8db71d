"""What a family's file says of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from ..architecture import Decoder
from ..checkpoint import Checkpoint
from ..config import Config

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# A null in these has a meaning of its own. In any other key it stands for the default.
_NULLABLE = (
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "q_lora_rank",
    "norm_topk_prob",
    "rope_interleave",
    *_TOKEN_KEYS,
)
TEXT_OF_MULTIMODAL = {r"^model\.language_model\.": "model."}


@dataclass(frozen=True)
class Family:
    describe: Callable[[Config], Decoder]
    defaults: dict[str, Any]  # Those of transformers.
    renames: dict[str, str] = field(default_factory=dict)  # Patterns of other spellings of tensors' names.
    # How the names of vision, audio and multi-token prediction tensors start, which text generation does not use.
    skipped: tuple[str, ...] = ()
    # A layer after the last one that has this tensor is for multi-token prediction, and is skipped too.
    prediction_layer_mark: str | None = None
    is_multimodal: bool = False  # Then its settings are in `text_config`.

    def complete(self, config: Config) -> Config:
        """The text model's settings, with the keys that they leave out."""
        if self.is_multimodal:
            outer = {key: config.values[key] for key in ("tie_word_embeddings", *_TOKEN_KEYS) if config.has(key)}
            config = replace(config, values=config.section("text_config").values | outer)
        defaults = {
            key: value for key, value in self.defaults.items() if not (key in _NULLABLE and config.is_null(key))
        }
        heads = config.with_defaults(**defaults).count("num_attention_heads")
        if heads % defaults.get("num_key_value_heads", 1):  # No model can have that default, so each head has its own.
            defaults["num_key_value_heads"] = heads
        return config.with_defaults(**defaults)

    def decoder(self, config: Config) -> Decoder:
        return self.describe(self.complete(config))

    def skip_other_parts(self, checkpoint: Checkpoint, layers: int) -> None:
        checkpoint.skip(*self.skipped)
        for layer in (f"model.layers.{index}." for index in count(layers)):
            if self.prediction_layer_mark is None or layer + self.prediction_layer_mark not in checkpoint:
                break
            checkpoint.skip(layer)
