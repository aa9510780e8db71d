"""Ways to run an export that the tests and the opt-in tools share."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, Folder, cache_names
from onnxruntime_ep_nibble.engine.graph import adapt
from onnxruntime_ep_nibble.engine.runner import Runner, Slot

from . import families

ROOT = Path(__file__).resolve().parents[2]
# For tests that compare to the last bits.
export_f32 = partial(export, float_type="f32")


def export_case(root, case, weights=None, **options):
    export(families.write_checkpoint(root / "checkpoint", case, weights), root / "out", **options)
    return root / "out"


def plain_session(model):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"])


def first_step(path, tokens):
    """The inputs that run `tokens` with an empty cache."""
    folder = Folder.open(path)
    ids = np.array([tokens], np.int64)
    logits = onnx.load(folder.graph, load_external_data=False).graph.output[0]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(logits.type.tensor_type.elem_type)
    empty = np.zeros((1, folder.kv_heads, 0, folder.head_size), dtype)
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


class Steps:
    """Feeds tokens to an export, as the engine's runner does, and shows the logits."""

    SPARE_POSITIONS = 2

    def __init__(self, folder, open_session=plain_session, windows=True):
        model = onnx.load(folder.graph)
        folder = adapt(model.graph, folder, keep_only_windows=windows)
        self.runner = Runner(open_session(model.SerializeToString()), folder)
        self.slot = Slot(self.runner)

    def feed(self, tokens, rows=None):
        """The logits after the last token, or after each of the last `rows`."""
        if (needed := self.slot.length + len(tokens)) > self.slot.capacity:
            self.slot.reserve(max(needed + self.SPARE_POSITIONS, 2 * self.slot.capacity))
        self.slot.read(tokens, rows or 1)
        logits = self.slot.logits.read().astype(np.float32)[0]
        return logits if rows else logits[0]

    def resume(self, tokens):
        """Goes back to before the last of `tokens`, which the sequence must start with, and feeds what is missing."""
        return self.feed(tokens[self.slot.go_back(min(len(tokens) - 1, self.slot.length)) :])


def greedy_tokens(path, prompt, limit):
    """From a loop that shares nothing with the engine. The end token is left out."""
    tokens, stops = [], Folder.open(path).stop_tokens
    while len(tokens) < limit and (token := int(all_logits(path, [*prompt, *tokens])[-1].argmax())) not in stops:
        tokens.append(token)
    return tokens
