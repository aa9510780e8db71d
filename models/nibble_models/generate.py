"""Runs a decoder step by step."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from onnxruntime import InferenceSession

from .errors import ModelError
from .folder import Folder
from .state import CarriedState, SharedCache

Logits = NDArray[np.float32]

_FIRST_CAPACITY = 256
# Attention's scratch memory is the tokens in a run times the context, so a long prompt is fed in pieces.
_TOKENS_PER_RUN = 512
_INTEGERS = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}


class Decoder:
    """One sequence in progress. Its caches double when they are full."""

    def __init__(self, session: InferenceSession, folder: Folder) -> None:
        self.folder = folder
        self._session = session
        self._declared = {value.name: value for value in session.get_inputs()}
        known = {*folder.token_inputs.values(), *(names.past for names in folder.states)}
        if unknown := sorted(self._declared.keys() - known):
            raise ModelError(f"{folder.graph} has inputs that Nibble cannot fill: {', '.join(unknown)}")
        self._start()

    def _start(self) -> None:
        self.tokens: list[int] = []
        self.capacity = 0
        self._binding = self._session.io_binding()
        self._caches: list[SharedCache] = []
        self._carried: list[CarriedState] = []
        for names in self.folder.states:
            if declared := self._declared.get(names.past):
                if names.is_cache and self.folder.shares_cache:
                    self._caches.append(SharedCache(self._binding, declared, names, self.folder))
                else:
                    self._carried.append(CarriedState(self._binding, declared, names, self.folder))
        # The binding lists its outputs in the order in which they were first bound.
        self._binding.bind_output(self.folder.logits_output)
        for state in self._carried:
            state.bind()

    @property
    def length(self) -> int:
        return len(self.tokens)

    def resume(self, tokens: Sequence[int]) -> Sequence[int]:
        """Goes back to what the sequence has in common with `tokens`, and returns the rest of them, to be fed."""
        pairs = enumerate(zip(self.tokens, tokens[:-1], strict=False))
        common = next((index for index, (old, new) in pairs if old != new), min(self.length, len(tokens[:-1])))
        if common < self.length and (self._carried or not all(cache.can_rewind for cache in self._caches)):
            self._start()
        del self.tokens[common:]
        return tokens[self.length :]

    def feed(self, tokens: Sequence[int]) -> Logits:
        """Appends `tokens` and returns the logits for the token after them."""
        if not tokens:
            raise ModelError("the prompt is empty")
        needed = self.length + len(tokens)
        if needed > self.folder.context_length:
            raise ModelError(f"{needed} tokens do not fit the model's context of {self.folder.context_length}")
        if needed > self.capacity:
            self.capacity = min(max(needed, 2 * self.capacity, _FIRST_CAPACITY), self.folder.context_length)
            for cache in self._caches:
                cache.reserve(self.capacity)
        for start in range(0, len(tokens), _TOKENS_PER_RUN):
            logits = self._run(tokens[start : start + _TOKENS_PER_RUN])
        return logits

    def _run(self, tokens: Sequence[int]) -> Logits:
        self._bind_tokens(tokens)
        self._binding.bind_output(self.folder.logits_output)
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        logits, *presents = self._binding.get_outputs()
        for state, present in zip(self._carried, presents, strict=False):
            state.value = present
            state.bind()
        self.tokens += tokens
        return np.array(logits.numpy()[0, -1], np.float32)

    def _bind_tokens(self, tokens: Sequence[int]) -> None:
        end = self.length + len(tokens)
        rows = {
            "input_ids": np.array(tokens),
            "attention_mask": np.ones(end),
            "position_ids": np.arange(self.length, end),
        }
        for role, name in self.folder.token_inputs.items():
            if declared := self._declared.get(name):
                # Multimodal rotary positions have a leading axis, along which text is the same.
                shape = (*declared.shape[:-2], 1, len(rows[role]))
                values = np.broadcast_to(rows[role], shape).astype(_INTEGERS[declared.type], order="C")
                self._binding.bind_cpu_input(name, values)


def generate(
    decoder: Decoder, logits: Logits, limit: int, pick: Callable[[Logits, Sequence[int]], int]
) -> Iterator[int]:
    """From the prompt's `logits`, yields tokens until a stop token, `limit` or the context's end."""
    for count in range(1, limit + 1):
        if not np.isfinite(logits).all():
            raise ModelError(f"the model's logits after token {decoder.length} are not finite")
        token = pick(logits, decoder.tokens)
        if token in decoder.folder.stop_tokens:
            return
        yield token
        if count == limit or decoder.length == decoder.folder.context_length:
            return
        logits = decoder.feed([token])
