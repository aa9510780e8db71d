"""GGUF files that llama.cpp's converter and quantizer wrote, and ways to change them. write_ggufs.py stores them."""

import lzma
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np

from nibble_models.gguf.header import read_part

STORED = Path(__file__).parent / "stored" / "gguf"
ANSWERS = STORED / "answers.npz"  # transformers' logits for each case's checkpoint, and llama.cpp's tokens.
TOKENS = [*range(7, 250, 13), 257, 66, 66]
COLUMNS = slice(None, None, 7)  # Of the logits.

_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
_NO_EXPERTS = dict.fromkeys(("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"))
# fmt: off
# The checkpoint, from `cases` or `families`; changes to settings that a file cannot hold; and the converter's flags.
CASES = {
    "llama": ("llama_tiny", {}),
    "llama_rope_freqs": ("llama_real", {}, "--fuse-qkv"),
    "mixtral": ("mixtral_options", dict(sliding_window=None)),
    "granitemoe": ("granitemoe", {}),
    "granite": ("granitemoehybrid_tiny", dict(layer_types=["attention"] * 2, num_experts_per_tok=0)),
    "granitehybrid": ("granitemoehybrid_real", dict(num_local_experts=6, num_experts_per_tok=2)),
    "olmoe": ("olmoe", dict(rms_norm_eps=1e-5)),
    "qwen2moe": ("qwen2_moe_real", dict(num_experts=6)),
    "qwen3": ("qwen3_real", {}),
    "qwen3moe": ("qwen3_moe", dict(rope_scaling=_YARN), "--fuse-qkv"),
    "qwen3next": ("qwen3_next_tiny", dict(norm_topk_prob=True, mlp_only_layers=[]), "--no-mtp"),
    "qwen35moe": ("qwen3_5_moe_tiny", dict(linear_value_head_dim=32), "--no-mtp", "--fuse-gate-up-exps"),
    "gpt-oss": ("gpt_oss", dict(swiglu_limit=7.0)),
    "gemma4": ("gemma4_tiny", dict(attention_bias=False)),
    "gemma4_dense": ("gemma4_dense_tiny", {}),
    "nemotron_h_moe": ("nemotron_h_real", dict(n_routed_experts=8, num_attention_heads=2, moe_latent_size=64)),
    "nemotron_h": ("nemotron_h_tiny", dict(hybrid_override_pattern="M-*", use_bias=False) | _NO_EXPERTS),
    "glm4moe": ("glm4_moe_tiny", {}, "--no-mtp"),
    "deepseek_v2": ("deepseek_v2_real", dict(n_routed_experts=8, kv_lora_rank=64)),
    "deepseek_v3": ("deepseek_v3_tiny", {}),
    "glm_flash": ("glm4_moe_lite_real", dict(n_routed_experts=8, kv_lora_rank=64), "--no-mtp"),
    "lfm2moe": ("lfm2_moe_real", dict(num_experts=6)),
    "minimax-m2": ("minimax_m2_real", dict(num_local_experts=12)),
    "ernie4_5-moe": ("ernie4_5_moe_real", dict(moe_num_experts=8, hidden_size=160)),
}
# A Granite whose rows are long enough for every type, by llama-quantize's names for its mixtures of types.
MIXTURES = ("Q4_0", "Q4_K_M", "Q8_0", "MXFP4_MOE")
TYPES = (
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS",
    "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4",
)
TEXTS = (
    "Hello world", " leading, and trailing  ", "I'm sure THEY'RE 1234567 or 3.14159, ½ and ١٢٣", "a\n\n\nb \r\n\t c",
    "camelCase HTTPServer приветМир e\u0301tude", "        return x[i]/y; // (…)\n", "中文、かな 한국어 हिन्दी 😀",
    "\u3000wide\u00a0space <think>x</think>$+^~|", "",
)
# fmt: on
VOCABULARIES = ("gpt2", "llama", "gemma4")  # Trained on those texts, with merges across all kinds of characters.
SPLIT = [f"split-{number:05}-of-00003.gguf" for number in (1, 2, 3)]  # Of the case "granitemoe".


def unpacked(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (name if name.endswith(".gguf") else f"{name}.gguf")
    path.write_bytes(lzma.decompress((STORED / f"{path.name}.xz").read_bytes()))
    return path


def rewritten(source, path, keys=None, tensors=None):
    """A copy with these keys, and these tensors of floats. None removes one."""
    with ExitStack() as files:
        values = read_part(source, files).metadata.values | (keys or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        if value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {x.name: (np.array(x.data), x.tensor_type) for x in gguf.GGUFReader(source).tensors}
    for name, (data, kind) in (stored | {name: (x, None) for name, x in (tensors or {}).items()}).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    return finished(writer, path)


def finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def dequantized(path):
    """Each tensor's values, by the `gguf` package alone."""
    return {x.name: np.array(gguf.dequantize(x.data, x.tensor_type)) for x in gguf.GGUFReader(path).tensors}
