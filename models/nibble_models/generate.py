"""Runs a decoder step by step, and picks tokens from its logits."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from onnxruntime import InferenceSession, OrtValue

from .errors import ModelError
from .folder import Folder, cache_names

_FIRST_CAPACITY = 256
# Attention's scratch memory is the tokens in a run times the context, so a long prompt is fed in pieces.
_TOKENS_PER_RUN = 512


class Decoder:
    """One sequence in progress, on a session of the graph that gives only the last position's logits.

    Each layer's past and present are bound to one buffer, so a step writes only its own keys and values. The buffers
    double when they are full. They are host memory, which is right only while attention runs on the CPU: ONNX Runtime
    would copy an input to another device once, when it is bound.
    """

    def __init__(self, session: InferenceSession, folder: Folder) -> None:
        self.folder = folder
        self.length = 0
        self.capacity = 0
        self._session = session
        self._binding = session.io_binding()
        self._cache: dict[str, NDArray[np.float32]] = {}
        self._logits = np.empty((1, 1, folder.vocab_size), np.float32)
        self._binding.bind_ortvalue_output("logits", OrtValue.ortvalue_from_numpy(self._logits))

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends `tokens` and returns the logits for the token after them."""
        if not tokens:
            raise ModelError("the prompt is empty")
        needed = self.length + len(tokens)
        if needed > self.folder.context_length:
            raise ModelError(f"{needed} tokens do not fit the model's context of {self.folder.context_length}")
        if needed > self.capacity:
            self._grow(min(max(needed, 2 * self.capacity, _FIRST_CAPACITY), self.folder.context_length))
        for start in range(0, len(tokens), _TOKENS_PER_RUN):
            logits = self._run(tokens[start : start + _TOKENS_PER_RUN])
        return logits

    def _run(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        self._binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        self._binding.bind_cpu_input("attention_mask", np.ones((1, self.length + len(tokens)), np.int64))
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        self.length += len(tokens)
        return self._logits.flatten()

    def _grow(self, capacity: int) -> None:
        for layer in range(self.folder.layers):
            for past, present in cache_names(layer):
                buffer = np.zeros((1, self.folder.kv_heads, capacity, self.folder.head_size), np.float32)
                if self.length:
                    buffer[:, :, : self.length] = self._cache[past][:, :, : self.length]
                value = OrtValue.ortvalue_from_numpy(buffer)  # A view: `_cache` keeps the memory alive.
                self._binding.bind_ortvalue_input(past, value)
                self._binding.bind_ortvalue_output(present, value)
                self._cache[past] = buffer
        self.capacity = capacity


def greedy(decoder: Decoder, logits: NDArray[np.float32], limit: int) -> Iterator[int]:
    """From the prompt's `logits`, yields the likeliest tokens until a stop token, `limit` or the context's end."""
    for count in range(1, limit + 1):
        if not np.isfinite(logits).all():
            raise ModelError(f"the model's logits after token {decoder.length} are not finite")
        token = int(logits.argmax())
        if token in decoder.folder.stop_tokens:
            return
        yield token
        if count == limit or decoder.length == decoder.folder.context_length:
            return
        logits = decoder.feed([token])
