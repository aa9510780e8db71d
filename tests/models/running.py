"""Ways to run an export that the tests and the opt-in tools share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

from nibble_models.folder import GRAPH_FILE, Folder, cache_names

ROOT = Path(__file__).resolve().parents[2]


def plain_session(model):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"])


def first_step(path, tokens):
    """The inputs that run `tokens` with an empty cache."""
    folder = Folder.open(path)
    ids = np.array([tokens], np.int64)
    empty = np.zeros((1, folder.kv_heads, 0, folder.head_size), np.float32)
    pasts = {past: empty for layer in range(folder.layers) for past, _ in cache_names(layer)}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **pasts}


def all_logits(path, tokens, open_session=plain_session):
    return open_session(path / GRAPH_FILE).run(["logits"], first_step(path, tokens))[0][0]


def python(*arguments, **environment):
    """Runs a new interpreter that finds the project's packages."""
    search = os.pathsep.join(str(ROOT / folder) for folder in ("python", "models"))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search, **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
