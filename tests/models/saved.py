"""Random checkpoints of `cases`, with the tensors' names and shapes that transformers saved, and its logits for them.

The tensors' values are not stored. They come from the names, and int4 holds every matrix exactly.
"""

import json
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from . import cases, tiny

# Two prompts, steps that cross 64 tokens, a prompt of more than 64 on top of those, and steps again.
PIECES = [5, 53, *[1] * 12, 70, *[1] * 4]
COLUMNS = slice(None, None, 11)  # Of the logits.
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight", "router.proj.weight")


@dataclass(frozen=True)
class Saved:
    config: dict
    shapes: dict
    tokens: list | None = None
    logits: np.ndarray | None = None

    @classmethod
    def read(cls, case):
        with np.load(answer_file(case)) as stored:
            return cls(**json.loads(stored["checkpoint"].tobytes()), logits=stored["logits"])

    def write(self, case):
        checkpoint = json.dumps({"config": self.config, "shapes": self.shapes, "tokens": self.tokens}).encode()
        np.savez_compressed(answer_file(case), checkpoint=np.frombuffer(checkpoint, np.uint8), logits=self.logits)

    def tensors(self):
        has_sharp_attention = self.config["model_type"].startswith(("gemma4", "qwen3_5", "qwen3_next"))
        found = {name: random_values(name, shape, has_sharp_attention) for name, shape in self.shapes.items()}
        return {name: values.astype(ml_dtypes.bfloat16) for name, values in found.items()}


def answer_file(case):
    return tiny.ANSWER_FILE.with_name(f"{case}.npz")


def write_checkpoint(folder, case, weights=None, **changes):
    saved = Saved.read(case)
    skipped = dict.fromkeys(cases.SKIPPED.get(case, ()), np.ones(4, np.float32))
    return tiny.write_checkpoint(
        folder, saved.tensors() | skipped if weights is None else weights, saved.config, **changes
    )


def random_values(name, shape, has_sharp_attention):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # NumPy keeps this generator's stream fixed.
    if name.endswith("A_log"):
        return random.uniform(-4, 1, shape)  # Some heads remember all the tokens.
    if name.endswith("bias"):
        return random.normal(0, 0.02 if "statics" in name else 0.1 if "e_score" in name else 0.3, shape)
    if len(shape) == 1:
        is_small = has_sharp_attention and name.endswith(("q_norm.weight", "k_norm.weight"))
        return random.uniform(0.5, 1.5, shape) / (4 if is_small else 1)
    if name.endswith(_ROUTERS):  # Off the int4 grid, so that quantizing it would show.
        return random.normal(0, 8 if "router.proj" in name else 1, shape) / shape[-1] ** 0.5
    if shape[-1] % 32:
        # Large taps make queries and keys mostly positive. A product of theirs near 0 would magnify rounding.
        return random.normal(0, 2 if "linear_attn" in name else 0.5, shape)
    return tiny.exact_matrix(random, *shape) / 2 ** round(np.log2(shape[-1] / 64) / 2)
