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
from onnxruntime_ep_nibble.engine.plain import PlainRunner
from onnxruntime_ep_nibble.engine.single import SingleSequence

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


class Steps(SingleSequence):
    """Feeds tokens to an export on the engine's plain runner, and shows the logits."""

    MOST_TOKENS = 256

    def __init__(self, folder, open_session=plain_session):
        model = onnx.load(folder.graph)
        adapt(model.graph, folder)
        runner = PlainRunner(open_session(model.SerializeToString()), folder)
        super().__init__(runner, self.MOST_TOKENS, self.MOST_TOKENS)

    def feed(self, tokens, rows=None):
        """The logits after the last token, or after each of the last `rows`."""
        assert len(tokens) <= self.MOST_TOKENS
        self.read(tokens, rows or 1)
        logits = self.runner.logits.read(rows or 1).astype(np.float32)
        return logits if rows else logits[0]


def greedy_tokens(path, prompt, limit):
    """From a loop that shares nothing with the engine. The end token is left out."""
    tokens, stops = [], Folder.open(path).stop_tokens
    while len(tokens) < limit and (token := int(all_logits(path, [*prompt, *tokens])[-1].argmax())) not in stops:
        tokens.append(token)
    return tokens
