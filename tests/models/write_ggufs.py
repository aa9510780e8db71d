"""Rewrites stored/gguf/ with llama.cpp's converter, quantizer and tokenizer. Opt-in: docs/gguf.md has the commands."""

import argparse
import copy
import ctypes
import json
import lzma
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors import safe_open
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nibble_models.gguf.splitting import SPLITTINGS

from . import cases, families, ggufs, saved, tiny
from .against_transformers import load, logits_of

POOL = 16  # The matrices of a checkpoint draw their rows from this many of each length, so that the files compress.
WIDE = tiny.CONFIG | dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1, num_local_experts=3)


def write_checkpoint(folder, config, tensors=None, absent=()):
    """With transformers' logits."""
    plain = {key: x for key, x in config.items() if key not in ("quantization_config", *absent)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(plain)))
    if tensors is None:
        model.save_pretrained(folder / "shapes")
        with safe_open(folder / "shapes/model.safetensors", "numpy") as file:
            tensors = saved.Saved(config, {x: file.get_slice(x).get_shape() for x in file.offset_keys()}).tensors()
    tensors = pooled(tensors)
    # The converter has no defaults.
    whole = json.loads(model.config.to_json_string(use_diff=False)) | config
    whole = {key: x for key, x in whole.items() if x is not None}
    checkpoint = tiny.write_checkpoint(folder / "checkpoint", tensors, whole, architectures=[type(model).__name__])
    add_merge(checkpoint)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = (torch.from_numpy(tensors.pop(f"{name}_{part}")) for part in ("blocks", "scales"))
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    return checkpoint, logits_of(load(tiny.write_checkpoint(folder / "floats", tensors, plain)), ggufs.TOKENS)


def add_merge(checkpoint):
    """llama.cpp needs one."""
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["th"], tokenizer["model"]["merges"] = vocabulary.pop("ÿ"), [["t", "h"]]  # No UTF-8 has that byte.
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))


def pooled(tensors):
    random, pools, found = np.random.RandomState(0), {}, dict(tensors)
    for name, tensor in tensors.items():
        if len(rows := tensor.reshape(-1, tensor.shape[-1])) > POOL and tensor.shape[-1] >= 16:
            pool = pools.setdefault((rows.shape[1], rows.dtype), rows[:POOL])
            found[name] = pool[random.randint(0, POOL, len(rows))].reshape(tensor.shape)
    return found


def convert(source, checkpoint, path, *flags):
    """The converter knows tokenizers by a checksum, and each family's special tokens. It is told to take this one."""
    from conversion import get_model_class

    kind = get_model_class(json.loads((checkpoint / "config.json").read_text())["architectures"][0])
    with (
        patch("transformers.AutoTokenizer", PreTrainedTokenizerFast),
        patch("conversion.base.AutoConfig.from_pretrained", side_effect=ValueError),  # It would add experts' defaults.
        patch.object(kind, "set_vocab", kind._set_vocab_gpt2),
        patch.object(kind, "get_vocab_base_pre", lambda *_: "gpt-2"),
        patch.object(sys, "argv", ["", str(checkpoint), "--outfile", str(path), "--outtype", "f32", *flags]),
    ):
        runpy.run_path(source / "convert_hf_to_gguf.py", run_name="__main__")
    return path


def store(path):
    (ggufs.STORED / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes(), preset=6 | lzma.PRESET_EXTREME))


def write_case(source, root, case):
    base, changes, *flags = ggufs.CASES[case]
    is_saved = base in cases.CONFIGS
    config = (cases if is_saved else families).CONFIGS[base] | changes
    absent = [key for key, value in changes.items() if value is None]
    checkpoint, logits = write_checkpoint(root / case, config, None if is_saved else families.tensors(base), absent)
    store(convert(source, checkpoint, root / f"{case}.gguf", *flags))
    if case == "granitemoe":
        convert(source, checkpoint, root / "split.gguf", "--split-max-tensors", "12", "--no-tensor-first-split")
        for name in ggufs.SPLIT:
            store(root / name)
    return logits[:, ggufs.COLUMNS]


def write_mixtures(source, programs, root):
    floats = convert(source, write_checkpoint(root / "wide", WIDE)[0], root / "wide.gguf")
    for name in ggufs.MIXTURES:
        subprocess.run([programs / "llama-quantize", floats, root / f"{name}.gguf", name, "1"], check=True)
        store(root / f"{name}.gguf")


def write_types(programs, root):
    """One matrix of normal weights, as F32 and as ggml quantizes it to each type."""
    quantize = ctypes.CDLL(programs / "libggml-base.so").ggml_quantize_chunk
    quantize.argtypes = ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p
    values = np.random.RandomState(0).normal(0, 0.02, (8, 512)).astype(np.float16).astype(np.float32)
    writer, importance = gguf.GGUFWriter(root / "types.gguf", "types"), np.ones(512, np.float32)
    writer.add_tensor("F32", values)
    for kind in (gguf.GGMLQuantizationType[name] for name in ggufs.TYPES):
        blocks = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        quantize(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, importance.ctypes.data)
        writer.add_tensor(kind.name, blocks, raw_dtype=kind)
    store(ggufs.finished(writer, root / "types.gguf"))


def write_vocabulary(root, kind):
    """Returns llama.cpp's tokens of all the texts, for each way to split them, with -1 after each text."""
    trained, is_bytes = Tokenizer(models.BPE()), kind == "gpt2"
    trained.normalizer = normalizers.ByteLevel() if is_bytes else normalizers.Replace(" ", "▁")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_bytes else []
    texts = [text.replace("😀", "") for text in ggufs.TEXTS]
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 200, initial_alphabet=alphabet, max_token_length=6)
    trained.train_from_iterator(texts, trainer)
    model, types = json.loads(trained.to_str())["model"], gguf.TokenType
    tokens = {"<unk>": types.UNKNOWN, "<s>": types.CONTROL, "</s>": types.CONTROL, "<think>": types.USER_DEFINED}
    tokens |= {} if is_bytes else {f"<0x{byte:02X}>": types.BYTE for byte in range(256)}
    tokens |= {text: types.NORMAL for text in model["vocab"] if text not in tokens}
    writer = gguf.GGUFWriter(path := root / f"vocabulary-{kind}.gguf", "llama")
    writer.add_tokenizer_model(kind)
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(each) for each in tokens.values()])
    writer.add_token_scores([-float(id) for id in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    store(ggufs.finished(writer, path))
    answers = {}
    for name in SPLITTINGS if is_bytes else ["default"]:
        llama = llama_cpp.Llama(str(path), vocab_only=True, kv_overrides={"tokenizer.ggml.pre": name}, verbose=False)
        answers[f"{kind} {name}"] = [id for text in ggufs.TEXTS for id in (*llama.tokenize(text.encode()), -1)]
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("programs", type=Path, help="the folder of its built programs and libraries")
    arguments = parser.parse_args()
    sys.path.append(str(arguments.source))
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        answers = {case: write_case(arguments.source, root, case) for case in ggufs.CASES}
        for kind in ggufs.VOCABULARIES:
            answers |= write_vocabulary(root, kind)
        write_mixtures(arguments.source, arguments.programs, root)
        write_types(arguments.programs, root)
    np.savez_compressed(ggufs.ANSWERS, **answers)


if __name__ == "__main__":
    main()
