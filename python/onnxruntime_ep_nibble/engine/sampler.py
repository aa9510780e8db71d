"""Draws tokens where the logits are, with the plugin's `NibbleSample`. nibble_sampling.h defines its records."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnxruntime import SessionOptions

from nibble_models.sampling import Sampler

from .. import _open
from ..nodes.graph import onnx_type
from .memory import HOST, Buffer, Place
from .runner import CURSOR, run_options

MAX_ALTERNATIVES = 20
_DOMAIN = "com.microsoft.experimental"
_SETTINGS = np.dtype(
    [
        ("temperature", "<f4"),
        ("top_k", "<i4"),
        *((name, "<f4") for name in ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")),
        ("alternatives", "<i4"),
        ("given", "<i4"),
        ("seed", "<u8"),
    ]
)
_ADJUSTMENT = np.dtype([("bias", "<f4"), ("occurrences", "<i4")])
_DRAW = np.dtype(
    [
        ("token", "<i4"),
        ("logprob", "<f4"),
        ("alternatives", "<i4", MAX_ALTERNATIVES),
        ("logprobs", "<f4", MAX_ALTERNATIVES),
    ]
)
_INPUTS, _OUTPUTS = ("settings", "cursors", "adjustments"), ("draws", "new_cursors", "new_adjustments")


@dataclass(frozen=True)
class Draw:
    token: int  # -1 if the logits are not finite.
    logprob: float
    alternatives: dict[int, float]  # The likeliest tokens, with their log-probabilities.


class SamplerSession:
    def __init__(self, place: Place, logits_type: np.dtype[Any], variant: str | None = None) -> None:
        def declared(names: Sequence[str]) -> list[Any]:
            return [helper.make_tensor_value_info(name, TensorProto.UINT8, [None, None]) for name in names]

        logits = helper.make_tensor_value_info("logits", onnx_type(logits_type), [None, None])
        node = helper.make_node("NibbleSample", ["logits", *_INPUTS], _OUTPUTS, "sampler", domain=_DOMAIN)
        graph = helper.make_graph([node], "sampler", [logits, *declared(_INPUTS)], declared(_OUTPUTS))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        settings = SessionOptions()
        settings.intra_op_num_threads = 1  # A second pool would spin on the cores that the decoder needs.
        options = {"replay": "0"} | ({"variant": variant} if variant else {})
        self.session = _open(model, "cpu" if place == HOST else f"cuda:{place.number}", options, settings)
        self.options = run_options(waits=False)


class Drawer:
    """Draws a token from each row of some logits, any number of times."""

    def __init__(
        self,
        sampler: SamplerSession,
        logits: Buffer,
        cursors: Buffer,
        settings: NDArray[Any],
        adjustments: NDArray[Any],
    ) -> None:
        self._sampler, self._binding = sampler, sampler.session.io_binding()
        rows, vocabulary = len(settings), logits.shape[-1]
        self._alternatives = min(int(settings["alternatives"][0]), vocabulary)
        self._draws = Buffer(logits.place, _DRAW, [rows])
        inputs = [Buffer.holding(logits.place, settings), cursors, Buffer.holding(logits.place, adjustments)]
        self._kept = logits, inputs
        self._binding.bind_input("logits", *logits.tensor(shape=[rows, vocabulary]))
        for name, buffer in zip(_INPUTS, inputs, strict=True):
            self._binding.bind_input(name, *_as_bytes(buffer))
        for name, buffer in zip(_OUTPUTS, [self._draws, *inputs[1:]], strict=True):
            self._binding.bind_output(name, *_as_bytes(buffer))

    @classmethod
    def of_answer(
        cls,
        sampler: SamplerSession,
        logits: Buffer,
        cursors: Buffer,
        how: Sampler,
        prompt: Sequence[int],
        alternatives: int = 0,
    ) -> Self:
        rows, vocabulary = logits.shape[-2:]
        seed = secrets.randbits(64) if how.seed is None else int(how.seed) % 2**64
        limits = min(how.temperature, 1e30), min(how.top_k, vocabulary), how.top_p, how.min_p
        penalties = how.repetition_penalty, how.presence_penalty, how.frequency_penalty
        settings = np.array([(*limits, *penalties, alternatives, -1, seed)] * rows, _SETTINGS)
        adjustments = np.zeros((rows * how.adjusts_logits, vocabulary), _ADJUSTMENT)
        if how.adjusts_logits:
            adjustments["bias"][:, list(how.logit_bias)] = list(how.logit_bias.values())
            adjustments["occurrences"][:, [token for token in prompt if token < vocabulary]] = 1
        return cls(sampler, logits, cursors, settings, adjustments)

    @classmethod
    def of_given(cls, sampler: SamplerSession, logits: Buffer, tokens: Sequence[int], alternatives: int) -> Self:
        """It reports `tokens`, one for each row, and draws none."""
        settings = np.zeros(len(tokens), _SETTINGS)
        settings["given"], settings["alternatives"] = tokens, alternatives
        cursors = Buffer.holding(logits.place, np.zeros(len(tokens), CURSOR))
        return cls(sampler, logits, cursors, settings, np.zeros((0, logits.shape[-1]), _ADJUSTMENT))

    def submit(self) -> None:
        self._sampler.session.run_with_iobinding(self._binding, self._sampler.options)

    def collect(self) -> list[Draw]:
        """On a GPU this waits for the draw, and not for what was submitted after it."""
        count = self._alternatives
        return [
            Draw(token, logprob, dict(zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True)))
            for token, logprob, tokens, logprobs in self._draws.read().tolist()
        ]


def _as_bytes(buffer: Buffer) -> tuple[Any, ...]:
    row_bytes = buffer.dtype.itemsize * int(np.prod(buffer.shape[1:]))
    return buffer.tensor(np.uint8, [buffer.shape[0], row_bytes])
