"""An export of a well-known shape with random weights, written by the exporter's own builder."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, models

from nibble_models.architecture import Attention, Experts, Linear, Mixture, Settings, SwiGlu
from nibble_models.builder import write_decoder
from nibble_models.descriptions import write_descriptions
from nibble_models.mxfp4 import Mxfp4
from nibble_models.quantize import BLOCK_SIZE
from nibble_models.quantized import Floats, Quantized
from nibble_models.rotary import Rotary
from nibble_models.tokenizer import describe_choice

GPT_OSS_20B = Settings(
    genai_type="gptoss",
    layers=24,
    hidden_size=2880,
    vocab_size=201088,
    context_length=131072,
    heads=64,
    kv_heads=8,
    head_size=64,
    experts=32,
    experts_per_token=4,
    expert_width=2880,
    norm_epsilon=1e-5,
    rotary=Rotary(150000 ** -(np.arange(32) / 32), 131072),
    tied_embedding=False,
    attention_scale=0.125,
    attention_bias=True,
    attention_sinks=True,
    window=128,
    full_attention_layers=frozenset(range(1, 24, 2)),
    moe_bias=True,
    activation=SwiGlu(1.702, 1.0, 7.0),
)
TINY = replace(GPT_OSS_20B, layers=2, hidden_size=64, vocab_size=136, heads=2, kv_heads=1, expert_width=64, window=4)

_RANDOM = np.random.default_rng(0)
# Of a prime length, so that no two rows repeat each other.
_POOL = 1_000_003


def write_random_export(settings: Settings, folder: Path) -> None:
    write_decoder(_RandomWeights(settings), folder, native_mxfp4=True, float_type=np.float16)
    Tokenizer(models.WordLevel({f"w{id}": id for id in range(settings.vocab_size)}, "w0")).save(
        f"{folder}/tokenizer.json"
    )
    record = describe_choice(folder, "TokenizersBackend")
    write_descriptions(folder, settings, {"eos_token_id": [0]}, {"temperature": 0.0}, record)


def _floats(*shape: int, spread: float, mean: float = 0.0) -> Floats:
    return np.asarray(np.resize(_RANDOM.normal(mean, spread, _POOL).astype(np.float32), shape))


def _int4(n: int, k: int, spread: float) -> Quantized:
    """Scales have both signs, or the codes' mean would give every token the same experts."""
    codes = np.resize(_RANDOM.integers(256, size=_POOL, dtype=np.uint8), (n, k // 2))
    sizes = _floats(n, k // BLOCK_SIZE, spread=1)
    return Quantized(4, codes, ((np.sign(sizes) + sizes / 4) * (spread / 5 / k**0.5)).astype(np.float32))


@cache
def _mxfp4(experts: int, n: int, k: int) -> Experts:
    codes = np.resize(_RANDOM.integers(256, size=_POOL, dtype=np.uint8), (experts, n, k // 2))
    exponents = _RANDOM.integers(118, 120, (experts, n, k // BLOCK_SIZE), np.uint8)
    return Experts(list(map(Mxfp4, codes, exponents)), _floats(experts, n, spread=0.02))


class _RandomWeights:
    """The embedding outweighs the layers, so routing follows the token and is close to uniform."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._hidden = settings, settings.hidden_size

    def head(self) -> Quantized:
        return _int4(self.settings.vocab_size, self._hidden, spread=3)

    def embedding(self) -> np.ndarray:
        values = _RANDOM.normal(0, 4, _POOL).astype(ml_dtypes.bfloat16)
        return np.resize(values, (self.settings.vocab_size, self._hidden))

    def final_norm(self) -> Floats:
        return _floats(self._hidden, spread=0.02, mean=1)

    def attention(self, _index: int) -> Attention:
        sizes = self.settings.qkv_sizes
        qkv, out = (
            Linear(_int4(n, k, spread=0.5), _floats(n, spread=0.02))
            for n, k in ((sum(sizes), self._hidden), (self._hidden, sizes[0]))
        )
        return Attention(self.final_norm(), qkv, out, None, _floats(self.settings.heads, spread=1))

    def mixture(self, _index: int) -> Mixture:
        experts, width = self.settings.experts, self.settings.expert_width
        router, bias = _floats(experts, self._hidden, spread=0.01), _floats(experts, spread=0.001)
        gate_up, down = _mxfp4(experts, 2 * width, self._hidden), _mxfp4(experts, self._hidden, width)
        return Mixture(self.final_norm(), router, bias, gate_up, down)
