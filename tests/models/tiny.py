"""A tiny random Granite-MoE checkpoint that int4 holds exactly, so that its export must match to rounding error."""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, HIDDEN, WIDTH, EXPERTS, LAYERS = 258, 128, 96, 6, 2
STOP = 256
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 700,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.75,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
    "eos_token_id": STOP,
}
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{% endfor %}{{ '>' * add_generation_prompt }}"
)
TOKENS = [7, 250, 31, 99, 4, 180, 66, 66, 257, 12, 143, 201]
# transformers' logits for TOKENS; write_answers.py writes it.
ANSWER_FILE = Path(__file__).parent / "answers" / "granitemoe.npy"
# This checkpoint with a context of 64, as the first release exported it. It is never written again.
FORMAT_1 = Path(__file__).parent / "stored" / "format_1"
TOLERANCE = 1e-4  # On the relative error of a row of logits, in f32.


def exact_matrix(random, *shape):
    """Every block is a power of two, of either sign, times steps of -8 to 7 that include -8."""
    steps = random.randint(-7, 8, (*shape[:-1], shape[-1] // 32, 32))
    np.put_along_axis(steps, random.randint(0, 32, (*steps.shape[:-1], 1)), -8, axis=-1)
    return (steps * random.choice([1 / 32, -1 / 32, 1 / 64, -1 / 64], (*steps.shape[:-1], 1))).reshape(shape)


def tensors():
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed, which ANSWER_FILE relies on.
    matrix = partial(exact_matrix, random)

    def gain():
        return random.uniform(0.5, 1.5, HIDDEN)

    found = {"model.embed_tokens": matrix(VOCAB, HIDDEN), "model.norm": gain()}
    for index in range(LAYERS):
        layer = {
            "input_layernorm": gain(),
            "self_attn.q_proj": matrix(HIDDEN, HIDDEN),
            "self_attn.k_proj": matrix(HIDDEN // 2, HIDDEN),
            "self_attn.v_proj": matrix(HIDDEN // 2, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HIDDEN),
            "post_attention_layernorm": gain(),
            # Off the int4 grid, so that quantizing it would show.
            "block_sparse_moe.router.layer": random.normal(0, 0.1, (EXPERTS, HIDDEN)),
            "block_sparse_moe.input_linear": matrix(EXPERTS, 2 * WIDTH, HIDDEN),
            "block_sparse_moe.output_linear": matrix(EXPERTS, HIDDEN, WIDTH),
        }
        found |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor.astype(ml_dtypes.bfloat16) for name, tensor in found.items()}


def write_checkpoint(folder, weights=None, config=CONFIG, **changes):
    folder.mkdir(parents=True)
    save_file(tensors() if weights is None else weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "bos_token": "<s>"}))
    _byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    return tokenizer
