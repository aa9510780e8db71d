"""Draws tokens where the logits are, with the plugin's `NibbleSample`. nibble_sampling.h defines its records."""

import math
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnxruntime import InferenceSession, SessionOptions

from nibble_models.sampling import MAX_ALTERNATIVES, Sampler

from .. import _open
from ..nodes.graph import onnx_type
from .events import Draw
from .memory import HOST, Buffer, run_options

_DOMAIN = "com.microsoft.experimental"
_INPUTS, _OUTPUTS = ("asks", "masks", "adjustments", "tokens"), ("draws", "new_adjustments", "new_tokens")
_SETTINGS = struct.Struct("<fi5fiiQ")
_ASK = struct.Struct(f"<{_SETTINGS.size}s5i")
_ADJUSTMENT = np.dtype([("bias", "<f4"), ("occurrences", "<i4")])
ADJUSTMENT_BYTES = _ADJUSTMENT.itemsize
_DRAW = np.dtype(
    [
        ("token", "<i4"),
        ("logprob", "<f4"),
        ("alternatives", "<i4", MAX_ALTERNATIVES),
        ("logprobs", "<f4", MAX_ALTERNATIVES),
    ]
)
_TOKEN_AND_LOGPROB = struct.Struct(f"<if{_DRAW.itemsize - 8}x")


@dataclass(slots=True, eq=False)
class Seat:
    """What stays the same in all of a request's draws."""

    settings: bytes
    alternatives: int
    adjustments: int  # Its row of biases and counts, or -1.


class Ask(NamedTuple):
    seat: Seat  # Of one batch's asks that draw, no two have the same.
    row: int  # Of the logits.
    position: int  # The sequence's length. With the seed, it decides the draw.
    destination: int = -1  # The index in `tokens` that gets the token, if there is one.
    given: int = -1  # A token to report in place of a draw. It changes no penalty.
    mask: NDArray[np.int32] | None = None  # A bit for each allowed token. Tokens past its end are not allowed.


class Sampling:
    """`submit` and `collect` alternate. `threads` share a batch's asks on a CPU."""

    def __init__(
        self, logits: Buffer, tokens: Buffer, most_asks: int, variant: str | None = None, threads: int = 1
    ) -> None:
        self._logits, self._tokens, self._place = logits, tokens, logits.place
        self._vocabulary = vocabulary = logits.shape[-1]
        self._session = _open_session(logits, variant, threads)
        self._binding, self._options = self._session.io_binding(), run_options(waits=False)
        self._asks = Buffer(self._place, np.uint8, [most_asks, _ASK.size])
        self._draws = Buffer(self._place, _DRAW, [most_asks])
        self._binding.bind_input(
            "logits", *logits.tensor(shape=[logits.size // logits.dtype.itemsize // vocabulary, vocabulary])
        )
        self._bind_in_place("tokens", tokens.tensor(np.uint8, [tokens.size // 4, 4]))
        self._masks = self._new_masks(0)
        self._adjustments = Buffer(self._place, _ADJUSTMENT, [0, vocabulary])
        self.reset()

    def reset(self) -> None:
        """Ends all seats, also after an interruption. It needs no more of the device's memory."""
        self._set_masks(self._masks)
        self._set_adjustments(self._adjustments)
        self._free_rows = list(reversed(range(self._adjustments.shape[0])))
        self._bound = 0  # The number of asks that the binding has.
        self._submitted: Sequence[Ask] = ()

    def begin(self, how: Sampler, prompt: Sequence[int], alternatives: int = 0) -> Seat:
        """Only a bias or a penalty takes memory, and so can raise `OutOfMemoryError`."""
        row = self._take_adjustments(how, prompt) if how.adjusts_logits else -1
        seed = secrets.randbits(64) if how.seed is None else int(how.seed) % 2**64
        limits = min(how.temperature, 1e30), min(how.top_k, self._vocabulary), how.top_p, how.min_p
        penalties = how.repetition_penalty, how.presence_penalty, how.frequency_penalty
        alternatives = min(alternatives, MAX_ALTERNATIVES, self._vocabulary)
        return Seat(_SETTINGS.pack(*limits, *penalties, alternatives, row, seed), alternatives, row)

    def end(self, seat: Seat) -> None:
        """A draw that is already submitted is still made."""
        if seat.adjustments >= 0:
            self._free_rows.append(seat.adjustments)
            seat.adjustments = -1

    def submit(self, asks: Sequence[Ask]) -> None:
        self._submitted = ()
        if not asks:
            return
        records, masks, pack = [], [], _ASK.pack
        for seat, row, position, destination, given, mask in asks:
            if mask is not None:
                masks.append(mask)
            records.append(
                pack(seat.settings, row, position, destination, given, -1 if mask is None else len(masks) - 1)
            )
        if masks:
            self._send_masks(masks)
        self._asks.send(b"".join(records))
        if len(asks) != self._bound:
            self._binding.bind_input("asks", *_as_bytes(self._asks, len(asks)))
            self._binding.bind_output("draws", *_as_bytes(self._draws, len(asks)))
            self._bound = len(asks)
        self._session.run_with_iobinding(self._binding, self._options)
        self._submitted = tuple(asks)

    def collect(self) -> list[Draw]:
        """On a GPU this waits for the draws, and not for what was queued after them."""
        asks, self._submitted = self._submitted, ()
        if not asks:
            return []
        records, new = self._draws.read(len(asks)), tuple.__new__  # Twice as fast as a NamedTuple's own.
        draws = [new(Draw, (token, logprob, {})) for token, logprob in _TOKEN_AND_LOGPROB.iter_unpack(records.data)]
        for index, ask in enumerate(asks):
            if (count := ask.seat.alternatives) and draws[index].token >= 0:
                tokens, logprobs = (records[name][index, :count].tolist() for name in ("alternatives", "logprobs"))
                draws[index].alternatives.update(zip(tokens, logprobs, strict=True))
        return draws

    def _take_adjustments(self, how: Sampler, prompt: Sequence[int]) -> int:
        values = np.zeros(self._vocabulary, _ADJUSTMENT)
        values["bias"][list(how.logit_bias)] = list(how.logit_bias.values())
        seen = np.asarray(prompt, np.intp)
        values["occurrences"][seen[seen < self._vocabulary]] = 1
        if not self._free_rows:
            old, rows = self._adjustments, self._adjustments.shape[0]
            grown = Buffer(self._place, _ADJUSTMENT, [max(2 * rows, 1), self._vocabulary])
            grown.copy_from(old, 0, 0, old.size)
            self._set_adjustments(grown)
            self._free_rows += reversed(range(rows, grown.shape[0]))
        self._adjustments.send(values, self._free_rows[-1] * values.nbytes)
        return self._free_rows.pop()

    def _set_adjustments(self, buffer: Buffer) -> None:
        self._bind_in_place("adjustments", _as_bytes(buffer, buffer.shape[0]))
        self._adjustments = buffer

    def _send_masks(self, masks: Sequence[NDArray[np.int32]]) -> None:
        if len(masks) > self._masks.shape[0]:
            self._set_masks(self._new_masks(1 << (len(masks) - 1).bit_length()))
        rows = self._staged_masks[: len(masks)]
        for row, mask in zip(rows, masks, strict=True):
            words = mask.reshape(-1)[: len(row)]
            row[: len(words)], row[len(words) :] = words, 0
        self._masks.send(rows)

    def _new_masks(self, rows: int) -> Buffer:
        return Buffer(self._place, np.int32, [rows, -(-self._vocabulary // 32)])

    def _set_masks(self, buffer: Buffer) -> None:
        self._masks, self._staged_masks = buffer, np.empty(buffer.shape, np.int32)
        self._binding.bind_input("masks", *_as_bytes(buffer, buffer.shape[0]))

    def _bind_in_place(self, name: str, tensor: tuple[Any, ...]) -> None:
        self._binding.bind_input(name, *tensor)
        self._binding.bind_output(f"new_{name}", *tensor)


def _open_session(logits: Buffer, variant: str | None, threads: int) -> InferenceSession:
    def declared(names: Sequence[str]) -> list[Any]:
        return [helper.make_tensor_value_info(name, TensorProto.UINT8, [None, None]) for name in names]

    first = helper.make_tensor_value_info("logits", onnx_type(logits.dtype), [None, None])
    node = helper.make_node("NibbleSample", ["logits", *_INPUTS], _OUTPUTS, "sampler", domain=_DOMAIN)
    graph = helper.make_graph([node], "sampler", [first, *declared(_INPUTS)], declared(_OUTPUTS))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    settings, on_host = SessionOptions(), logits.place == HOST
    settings.intra_op_num_threads = max(threads, 1) if on_host else 1
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The decoder needs those cores.
    options = {"replay": "0"} | ({"variant": variant} if variant else {})
    return _open(model, "cpu" if on_host else f"cuda:{logits.place.number}", options, settings)


def _as_bytes(buffer: Buffer, rows: int) -> tuple[Any, ...]:
    return buffer.tensor(np.uint8, [rows, buffer.dtype.itemsize * math.prod(buffer.shape[1:])])
