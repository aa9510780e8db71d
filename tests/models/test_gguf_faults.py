"""A damaged, inconsistent or unsupported GGUF file is refused by name."""

import re
import struct

import numpy as np
import pytest

from nibble_models.errors import ModelError
from nibble_models.export import export

from . import ggufs
from .running import python
from .test_gguf import header_of

HUGE = struct.pack("<Q", 2**60)
ONES = np.ones(128, np.float32)


def assert_refused(path, cause):
    with pytest.raises(ModelError, match=cause) as error:
        export(path, path.parent / "out")
    assert ".gguf" in str(error.value) and not (path.parent / "out").exists()


def patched(data, after, skip, new):
    at = data.index(after) + len(after) + skip
    return data[:at] + new + data[at + len(new) :]


# What comes before the damage, how many bytes later it starts, the bytes, and the message.
DAMAGE = [
    (b"", 0, b"PK\3\4", "is not a GGUF file"),
    (b"", 0, b"version https://git-lfs", "Git LFS pointer"),
    (b"GGUF", 0, b"\1", "has GGUF version 1"),
    (b"GGUF", 0, b"\0\0\0\3", "is big-endian"),
    (b"GGUF", 4, HUGE, f"has {2**60} tensors"),
    (b"GGUF", 12, HUGE, f"and {2**60} keys"),
    (b"GGUF", 4, struct.pack("<Q", 60000), "damaged: the name of a tensor"),
    (b"GGUF", 20, HUGE, "the name of a key ends at byte"),
    (b"general.architecture", 0, b"\x63", "key general.architecture has values of type 99"),
    (b"general.architecture", 4, HUGE, "key general.architecture ends at byte"),
    (b"ggml.tokens", 4, b"\x09", "tokens has values of type 9"),
    (b"ggml.tokens", 8, HUGE, f"tokens has {2**60} values"),
    (b"ggml.tokens", 8, struct.pack("<Q", 2**21), "key tokenizer.ggml.tokens"),
    (b"ggml.tokens", 24, b"\xff", "tokens is not UTF-8"),
    (b"ggml.token_type", 8, HUGE, "token_type has"),
    (b"attn_q.weight", 0, b"\xff\xff\xff\xff", "attn_q.weight has 4294967295 axes"),
    (b"attn_q.weight", 4, struct.pack("<Q", 0), "attn_q.weight has shape"),
    (b"attn_q.weight", 4, struct.pack("<Q", 48), "which Q4_0 cannot hold"),
    (b"attn_q.weight", 4, HUGE * 2, "attn_q.weight ends at byte"),
    (b"attn_q.weight", 20, b"\xc8", "attn_q.weight has type 200"),
    (b"attn_q.weight", 20, b"\x08", "but the tensors before it end at"),
    (b"attn_q.weight", 24, HUGE, f"attn_q.weight is at offset {2**60}"),
    (b"blk.0.attn_k", -1, b"q", "tensor blk.0.attn_q.weight is there twice"),
]


@pytest.mark.parametrize(("after", "skip", "new", "cause"), DAMAGE)
def test_a_damaged_header(tmp_path, after, skip, new, cause):
    path = ggufs.unpacked(tmp_path, "Q4_0")
    path.write_bytes(patched(path.read_bytes(), after, skip, new))
    assert_refused(path, cause)


def test_absurd_counts_in_a_large_file_need_no_memory(tmp_path):
    data = ggufs.unpacked(tmp_path, "Q4_0").read_bytes()
    sizes = [(b"general.architecture", 4), (b"ggml.tokens", 8), (b"ggml.token_type", 8), (b"GGUF", 4), (b"GGUF", 12)]
    for index, (after, skip) in enumerate(sizes):
        with (tmp_path / f"large{index}.gguf").open("wb") as file:
            file.write(patched(data, after, skip, struct.pack("<Q", 1 << 31)))
            file.truncate(1 << 35)
    program = """
import contextlib, pathlib, resource, sys
from nibble_models.errors import ModelError
from nibble_models.gguf.header import read_header
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
for path in pathlib.Path(sys.argv[1]).glob("large*"):
    try:
        read_header(path, contextlib.ExitStack())
    except ModelError as error:
        print(error)
"""
    assert python("-c", program, tmp_path).stdout.count("is truncated or damaged") == len(sizes)


def test_a_truncated_file(tmp_path):
    path = ggufs.unpacked(tmp_path, "Q4_K_M")
    data = path.read_bytes()
    for size in (*range(0, 40, 3), *range(40, 9000, 311), len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        assert_refused(path, "is truncated or damaged")


def test_a_file_that_is_not_there(tmp_path):
    assert_refused(tmp_path / "absent.gguf", "absent.gguf is missing")


@pytest.mark.parametrize(
    ("mixture", "name", "at", "new"),
    [
        ("Q4_0", "attn_q", 0, b"\0\x7c"),
        ("Q4_K_M", "ffn_up_exps", 2, b"\xff\xff"),
        ("Q4_K_M", "ffn_down_exps", 208, b"\0\xfc"),
        ("MXFP4_MOE", "ffn_up_exps", 0, b"\xff"),
    ],
)
def test_a_scale_that_is_not_finite(tmp_path, mixture, name, at, new):
    path = ggufs.unpacked(tmp_path, mixture)
    path.write_bytes(patched(path.read_bytes(), b"", header_of(path).tensors[f"blk.0.{name}.weight"].offset + at, new))
    assert_refused(path, f"{name}.weight holds NaN or infinite")


@pytest.mark.parametrize(
    ("case", "key", "value", "cause"),
    [
        ("llama", "general.architecture", "falcon", "cannot export general.architecture 'falcon', only deepseek2"),
        ("llama", "general.type", "adapter", "general.type = 'adapter' is not supported"),
        ("llama", "llama.block_count", 1, "block_count must be more than 1, for tensor blk.1"),
        ("llama", "llama.block_count", 3, "block_count must be less, since blk.2 has no tensors"),
        ("llama", "llama.block_count", 2**30, "block_count must be at most"),
        ("llama", "llama.context_length", 2**30, "must be at most"),
        ("llama", "llama.embedding_length", None, "embedding_length must be a positive integer"),
        ("llama", "llama.embedding_length", "wide", "embedding_length must be a positive integer"),
        ("llama", "llama.embedding_length", 256, r"has shape \[258, 128\], but the settings imply \[258, 256\]"),
        ("llama", "llama.feed_forward_length", [96, 64], "feed_forward_length must be the same in all layers"),
        ("llama", "llama.attention.head_count_kv", 4, "attn_k.* but the settings imply 192 rows"),
        ("llama", "llama.attention.value_length", 32, "value_length = 32 is not supported"),
        ("llama", "llama.rope.dimension_count", 32, "partial_rotary_factor"),
        ("llama", "llama.rope.scaling.type", "longrope", "must be none, linear or yarn"),
        ("llama", "llama.attention.causal", False, "llama.attention.causal = False is not supported"),
        ("llama", "llama.attn_logit_softcapping", 50.0, "attn_logit_softcapping = 50.0 is not supported"),
        ("llama", "prism.hadamard.version", 1, "prism.hadamard.version = 1 is not supported"),
        ("llama", "llama.vocab_size", 300, "vocab_size must be the number of tokens, 258"),
        ("llama", "tokenizer.ggml.model", "t5", "tokenizer.ggml.model must be .*, and is 't5'"),
        ("llama", "tokenizer.ggml.pre", "novel", "tokenizer.ggml.pre = 'novel' is not supported"),
        ("llama", "tokenizer.ggml.tokens", None, "tokenizer.ggml.tokens is missing"),
        ("llama", "tokenizer.ggml.tokens", ["a"] * 258, "has 'a' twice"),
        ("llama", "tokenizer.ggml.token_type", [1], "token_type has 1 values for 258 tokens"),
        ("llama", "tokenizer.ggml.merges", None, "tokenizer.ggml.merges is missing"),
        ("llama", "tokenizer.ggml.eos_token_id", 258, "eos_token_id is 258, outside the vocabulary"),
        ("llama", "tokenizer.chat_template", 3, "chat_template must be text"),
        ("llama", "general.sampling.top_p", 7.0, "top_p"),
        ("granitemoe", "granitemoe.expert_count", 5, "but the settings imply"),
        ("granitemoe", "granitemoe.expert_used_count", 7, "of only 6 experts"),
        ("qwen3moe", "qwen3moe.expert_gating_func", 2, "expert_gating_func must be 1, for softmax"),
        ("qwen35moe", "qwen35moe.ssm.time_step_rank", 5, "must be a multiple of 5 heads"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 1, "shared_kv_layers = 1 is not supported"),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True], "a count for each of 2 blocks"),
    ],
)
def test_a_setting(tmp_path, case, key, value, cause):
    assert_refused(ggufs.rewritten(ggufs.unpacked(tmp_path, case), tmp_path / "x.gguf", {key: value}), cause)


@pytest.mark.parametrize(
    ("case", "name", "values", "cause"),
    [
        ("llama", "blk.0.attn_sinks.weight", ONES, "would drop tensor blk.0.attn_sinks.weight"),
        ("llama", "blk.0.ffn_up.scale", ONES, "would drop tensor blk.0.ffn_up.scale"),
        ("llama", "blk.0.attn_q_norm.weight", ONES, "would drop .*blk.0.attn_q_norm.weight"),
        ("llama", "model.norm.weight", ONES, "would drop tensor model.norm.weight"),
        ("qwen3", "rope_freqs.weight", ONES[:64], "would drop tensor rope_freqs.weight"),
        ("llama", "blk.0.attn_norm.weight", ONES.astype(np.int32), "has type I32, which is not supported"),
        ("llama_rope_freqs", "rope_freqs.weight", ONES[:32] * 0, "must be 32 positive F32 values"),
        ("llama_rope_freqs", "blk.0.attn_v.weight", np.stack([ONES] * 128), "hold the same weights"),
        ("gemma4", "rope_freqs.weight", ONES[:64] * 2, "must have ones, then 1e"),
        ("qwen3next", "blk.0.ssm_a", ONES[:6], "ssm_a must be negative"),
    ],
)
def test_a_tensor(tmp_path, case, name, values, cause):
    assert_refused(ggufs.rewritten(ggufs.unpacked(tmp_path, case), tmp_path / "x.gguf", tensors={name: values}), cause)


@pytest.mark.parametrize("case", ["granitemoe", "gpt-oss"])
def test_a_missing_tensor_is_named_as_the_file_would_have_it(tmp_path, case):
    source = ggufs.unpacked(tmp_path, case)
    for name in [name for name in header_of(source).tensors if not name.startswith(("blk.1.", "output."))]:
        path = ggufs.rewritten(source, tmp_path / "x.gguf", tensors={name: None})
        assert_refused(path, f"tensor {re.escape(name)} is missing")


def test_a_missing_misplaced_or_foreign_part(tmp_path):
    first, second, third = (ggufs.unpacked(tmp_path, name) for name in ggufs.SPLIT)
    own = third.read_bytes()
    third.unlink()
    assert_refused(first, "00003-of-00003.gguf is missing")
    for data, cause in [
        (second.read_bytes(), "is named as part 3 of 3, but its split.no is 1"),
        (ggufs.unpacked(tmp_path, "llama").read_bytes(), "is named as part 3 of 3, but .* split.count is 1"),
        (patched(own, b"split.tensors.count", 4, b"\x63"), "is not of the model in"),
        (patched(second.read_bytes(), b"split.no", 4, b"\2"), "is in both"),
        (own[:-100], "00003-of-00003.gguf is truncated"),
    ]:
        third.write_bytes(data)
        assert_refused(first, cause)
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "part 1 of 1, but .* split.count is 3")
