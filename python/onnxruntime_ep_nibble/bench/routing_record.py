"""Records a real model's router logits, for `routing` to judge the expert cache by."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

import onnxruntime_ep_nibble as nibble
from nibble_models.chat import Chat

from ..nodes.reference import Array
from ..scoring.texts import DEFAULT_TEXTS

_MOST_TOKENS = 1536
_ANSWER_TOKENS = 160
_QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "Write a Python function that merges two sorted lists.",
    "Erkläre mir, wie man Brot backt.",
    "A train covers 180 km in 2.5 hours. How long does it take for 414 km? Show your steps.",
    "Plan three days in Lisbon for me.",
    "Give me three planets and their moons as JSON.",
)


def _chat(folder: Path) -> list[int]:
    """The model's own answers, on one subject after another."""
    prompts = [Chat(folder).encode(question) for question in _QUESTIONS]
    with nibble.load(folder, "cpu") as model:
        answers = model.generate(prompts, max_tokens=_ANSWER_TOKENS, temperature=0.7, seed=1)
    return [token for prompt, answer in zip(prompts, answers, strict=True) for token in (*prompt, *answer.token_ids)]


def _routers(folder: Path) -> ort.InferenceSession:
    """The model, with each mixture's logits for its only outputs."""
    model = onnx.load(folder / "model_last_logits.onnx", load_external_data=False)
    names = [node.input[1] for node in model.graph.node if node.op_type in ("QMoE", "MoE")]
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return nibble.session(model.SerializeToString(), "cpu", settings, accuracy_level=4)


def _logits(session: ort.InferenceSession, tokens: list[int]) -> Array:
    ids = np.array([tokens[:_MOST_TOKENS]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for past in session.get_inputs():
        if past.name not in feeds:
            kind = np.float16 if past.type == "tensor(float16)" else np.float32
            feeds[past.name] = np.zeros((1, past.shape[1], 0, past.shape[3]), kind)
    return np.stack(session.run(None, feeds), axis=1)


def record(folder: Path) -> dict[str, Array]:
    """[token][layer][expert] for each kind of text. `folder` is an export whose layers all have attention."""
    texts = {name: Chat(folder).encode_text(path.read_text()) for name, path in DEFAULT_TEXTS.items()}
    texts["chat"] = _chat(folder)
    session = _routers(folder)
    return {name: _logits(session, tokens) for name, tokens in texts.items()}
