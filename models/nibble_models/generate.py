"""Runs a decoder step by step."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from onnxruntime import InferenceSession, OrtValue, RunOptions

from .errors import ModelError, PromptError
from .folder import GENAI_FILE, Folder
from .memory import LogitsReader, places
from .state import CarriedState, SharedCache

Logits = NDArray[np.float32]

# Room for an answer, so that the caches are not copied right after its prompt.
_SPARE_POSITIONS = 256
# Attention's scratch memory is the tokens in a run times the context, so a long prompt is fed in pieces.
TOKENS_PER_RUN = 512
_INTEGERS = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}


class Decoder:
    """One sequence in progress. Its caches double when they are full.

    On an NVIDIA GPU the caches and the logits stay there, at the same addresses from step to step, which lets the
    provider replay a step.
    """

    def __init__(self, session: InferenceSession, folder: Folder, run_options: RunOptions | None = None) -> None:
        self.folder = folder
        self._run_options = run_options
        self._session = session
        self._declared = {value.name: value for value in session.get_inputs()}
        known = {*folder.token_inputs.values(), *(names.past for names in folder.states)}
        if unknown := sorted(self._declared.keys() - known):
            raise ModelError(f"{folder.graph} has inputs that Nibble cannot fill: {', '.join(unknown)}")
        outputs = {value.name: value for value in session.get_outputs()}
        if folder.logits_output not in outputs:
            raise ModelError(f"{folder.graph} has no output {folder.logits_output}")
        self._require_stated_sizes()
        # Multimodal rotary positions have a leading axis, along which text is the same.
        self._token_inputs = [
            (role, name, declared.shape[:-2], _INTEGERS[declared.type])
            for role, name in folder.token_inputs.items()
            if (declared := self._declared.get(name))
        ]
        self.places = places(session)
        self._reader = LogitsReader(session, outputs[folder.logits_output], self.places[folder.logits_output])
        self._start()

    def _require_stated_sizes(self) -> None:
        """Caches are allocated from the folder's settings, so those must be the graph's."""
        stated = {"num_key_value_heads": (1, self.folder.kv_heads), "head_size": (3, self.folder.head_size)}
        for names in self.folder.states:
            shape = self._declared[names.past].shape if names.is_cache and names.past in self._declared else []
            for key, (axis, size) in stated.items():
                if len(shape) == 4 and isinstance(shape[axis], int) and shape[axis] != size:
                    raise ModelError(f"{GENAI_FILE}: {key} is {size}, but the graph's {names.past} has shape {shape}")

    def _start(self) -> None:
        self.tokens: list[int] = []
        self.capacity = 0
        self._binding = self._session.io_binding()
        self._caches: list[SharedCache] = []
        self._carried: list[CarriedState] = []
        for names in self.folder.states:
            if declared := self._declared.get(names.past):
                place = self.places[names.past]
                if names.is_cache and self.folder.shares_cache:
                    self._caches.append(SharedCache(self._binding, declared, place, names, self.folder))
                else:
                    self._carried.append(CarriedState(self._binding, declared, place, names, self.folder))
        # The binding lists its outputs in the order in which they were first bound.
        self._bind_logits(0)
        for state in self._carried:
            state.bind()

    def _bind_logits(self, tokens: int) -> None:
        """The next run allocates them, and later runs of as many tokens write to the same place."""
        self._binding.bind_output(self.folder.logits_output, *self.places[self.folder.logits_output])
        self._tokens_per_logits = tokens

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

    def feed(self, tokens: Sequence[int], progress: Callable[[int], object] | None = None) -> Logits:
        """Appends `tokens` and returns the logits for the token after them.

        `progress` gets the number of tokens in each piece that has been read. It may raise, to stop there.
        """
        self._make_room(tokens)
        for start in range(0, len(tokens), TOKENS_PER_RUN):
            piece = tokens[start : start + TOKENS_PER_RUN]
            logits = self._run(piece, 1)
            if progress:
                progress(len(piece))
        return logits.reshape(-1)

    def feed_each(self, tokens: Sequence[int]) -> Logits:
        """Appends `tokens` in one run and returns the logits after each. The graph must give them all."""
        self._make_room(tokens)
        return self._run(tokens, len(tokens))

    def require_room(self, tokens: Sequence[int]) -> None:
        """Raises if `tokens` cannot be fed."""
        if not tokens:
            raise PromptError("the prompt is empty")
        # A quantized embedding would answer such a token with zeros.
        if (largest := max(tokens)) >= self.folder.vocab_size:
            raise PromptError(f"token {largest} is outside the model's vocabulary of {self.folder.vocab_size}")
        needed = self.length + len(tokens)
        if needed > self.folder.context_length:
            raise PromptError(f"{needed} tokens do not fit the model's context of {self.folder.context_length}")

    def _make_room(self, tokens: Sequence[int]) -> None:
        self.require_room(tokens)
        needed = self.length + len(tokens)
        if needed > self.capacity:
            capacity = min(max(needed + _SPARE_POSITIONS, 2 * self.capacity), self.folder.context_length)
            for cache in self._caches:
                cache.reserve(capacity)
            self.capacity = capacity

    def _run(self, tokens: Sequence[int], rows: int) -> Logits:
        self._bind_tokens(tokens)
        if len(tokens) != self._tokens_per_logits:
            self._bind_logits(len(tokens))
        self._session.run_with_iobinding(self._binding, self._run_options)
        self._binding.synchronize_outputs()
        outputs = self._binding.get_outputs_as_ortvaluevector()  # `get_outputs` would wrap every cache too.
        for index, state in enumerate(self._carried, 1):
            state.value = OrtValue(outputs[index])
        for state in self._carried:
            state.bind()
        self.tokens += tokens
        return self._reader.last_rows(OrtValue(outputs[0]), rows)

    def _bind_tokens(self, tokens: Sequence[int]) -> None:
        end = self.length + len(tokens)
        rows = {"input_ids": tokens, "attention_mask": 1, "position_ids": range(self.length, end)}
        for role, name, leading_axes, dtype in self._token_inputs:
            values = np.empty((*leading_axes, 1, end if role == "attention_mask" else len(tokens)), dtype)
            values[...] = rows[role]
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
