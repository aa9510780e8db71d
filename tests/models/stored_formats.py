"""Checkpoints that quantizers wrote, with their own answers. write_formats.py and write_mlx.py store them."""

import json
import zlib
from dataclasses import dataclass, field
from functools import cache

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from . import saved, tiny

MODULE, SHAPE = "model.layers.0.mlp.up_proj", (20, 128)  # Of a case that is one matrix.
_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "F32": "f4", "F16": "f2"}
_TYPES |= {"U8": "u1", "U32": "u4", "I8": "i1", "I32": "i4", "I64": "i8"}


def original():
    """The matrix before it was quantized. bf16 holds it."""
    return np.random.RandomState(0).normal(0, 0.05, SHAPE).astype(ml_dtypes.bfloat16).astype(np.float32)


@dataclass
class Stored:
    files: dict  # config.json and any other settings, by name.
    tensors: dict
    answer: np.ndarray  # The matrix as its quantizer dequantizes it, or the model's logits with such weights.
    unquantized: np.ndarray = field(default_factory=lambda: np.zeros(0))  # The original model's logits.

    @property
    def config(self):
        return self.files["config.json"]

    def write_checkpoint(self, folder, writer="pt"):
        tiny.write_checkpoint(folder, {}, self.config)
        tensors = {name: np.array(tensor, order="C") for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": writer})
        for name, settings in self.files.items():
            (folder / name).write_text(json.dumps(settings))
        return folder


def read_folder(folder, prefix=""):
    """Its settings, and the tensors that start so."""
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    entries = dict(deserialize((folder / "model.safetensors").read_bytes()))
    tensors = {name: np.frombuffer(x["data"], _TYPES[x["dtype"]]).reshape(x["shape"]) for name, x in entries.items()}
    files = {name: files[name] for name in ("config.json", "hf_quant_config.json") if name in files}
    return files, {name: tensors[name] for name in sorted(tensors) if name.startswith(prefix)}


def store(tool, cases, keeps_values=lambda _case: True):
    """Values that are not kept come from `random_tensor`."""
    arrays = {}
    for case, stored in cases.items():
        layout = {name: [x.dtype.name, x.shape] for name, x in stored.tensors.items()}
        values = b"".join(x.tobytes() for x in stored.tensors.values()) if keeps_values(case) else b""
        arrays[f"{case}.about"] = np.frombuffer(json.dumps([stored.files, layout]).encode(), np.uint8)
        arrays[f"{case}.values"] = np.frombuffer(values, np.uint8)
        arrays |= {f"{case}.answer": stored.answer, f"{case}.unquantized": stored.unquantized}
    np.savez_compressed(tiny.ANSWER_FILE.with_name(f"format_{tool}.npz"), **arrays)


@cache
def _arrays():
    return {key: x for path in sorted(tiny.ANSWER_FILE.parent.glob("format_*.npz")) for key, x in np.load(path).items()}


def names(prefix):
    return [key.removesuffix(".about") for key in _arrays() if key.startswith(prefix) and key.endswith(".about")]


def read(case):
    about, values, answer, unquantized = (
        _arrays()[f"{case}.{x}"] for x in ("about", "values", "answer", "unquantized")
    )
    (files, layout), tensors, start = json.loads(about.tobytes()), {}, 0
    for name, (dtype, shape) in layout.items():
        if len(values):
            tensors[name] = np.frombuffer(values, dtype, int(np.prod(shape)), start).reshape(shape).copy()
            start += tensors[name].nbytes
        else:
            tensors[name] = random_tensor(name, layout)
    return Stored(files, tensors, answer, unquantized)


def random_tensor(name, layout):
    """For MLX's models in groups of 32, or of 64 at 8 bits. Zero points are whole, so they export exactly."""
    (dtype, shape), (module, _, part) = layout[name], name.rpartition(".")
    if f"{module}.scales" not in layout or part == "bias":
        return saved.random_values(name, shape, has_sharp_attention=True).astype(dtype)
    random = np.random.RandomState(zlib.crc32(module.encode()))
    if part == "weight":
        return random.randint(0, 1 << 32, shape, np.uint32)
    if dtype == "uint8":
        return random.randint(120, 123, shape).astype(dtype)
    top = 256 if layout[f"{module}.weight"][1][-1] == 16 * shape[-1] else 16
    scales, zeros = random.choice([-0.5, -0.25, 0.25, 0.5], shape) / top, top // 2 + random.randint(-2, 2, shape)
    return (scales if part == "scales" else -scales * zeros).astype(dtype)
