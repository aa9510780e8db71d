"""The runner for a graph that cannot be packed. It runs a step's parts one by one."""

import weakref
from collections.abc import Sequence

import numpy as np
from onnxruntime import InferenceSession

from nibble_models.folder import Folder

from .graph import LAST_POSITION, LENGTH, ROWS
from .memory import Buffer, run_options
from .runner import BLOCK_SIZE, SessionRunner
from .state import State, state_bytes
from .step import NONE, Caches, Layout, Part

_INTEGERS = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}
_ROLES = ("input_ids", "attention_mask", "position_ids")
_USUAL_LENGTH = 4096  # For the estimate of a state's size.


class PlainRunner(SessionRunner):
    """A state is all of a sequence's memory, and grows with it."""

    def __init__(self, session: InferenceSession, folder: Folder) -> None:
        super().__init__(
            session, folder, {ROWS, LAST_POSITION, LENGTH, *(folder.token_inputs[role] for role in _ROLES)}
        )
        size = state_bytes(self, min(_USUAL_LENGTH, folder.context_length))
        self.layout = Layout(BLOCK_SIZE, (Caches(None, 0),), size, False, scores_every_row=ROWS in self.inputs)
        self.runs_ahead, self.options = False, run_options(waits=True)
        self._states: dict[int, State] = {}
        self._weak = weakref.proxy(self)  # A cycle would keep the session after the model is closed.
        self._parts: Sequence[Part] = ()

    def allocate(self, tokens: int, sequences: int, rows: int, spare_rows: int) -> None:
        self.tokens = Buffer(self.place, np.int32, [tokens])
        self.logits, self._unwanted = self._new_logits(rows + spare_rows), self._new_logits(1)

    def grow(self, pool: int, capacity: int) -> bool:
        """A state gets its memory when it is written."""
        return True

    def copy_block(self, pool: int, source: int, target: int) -> None:
        if pool == len(self.layout.caches):
            self._states[target] = self._states[source].copy()

    def prepare(self, parts: Sequence[Part]) -> None:
        self._parts = [part._replace(tokens=list(part.tokens)) for part in parts]

    def run(self) -> None:
        row = 0
        for part in self._parts:
            if part.source != part.target:
                self._states.pop(part.target, None)
                self._states[part.target] = (
                    State(self._weak) if part.source == NONE else self._states[part.source].copy()
                )
            state = self._states[part.target]
            state.reserve(part.start + len(part.tokens))
            self._bind(state, part, row)
            state.run()
            row += part.rows

    def _bind(self, state: State, part: Part, row: int) -> None:
        names, end, rows = self.folder.token_inputs, part.start + len(part.tokens), part.rows or 1
        values = {
            names["input_ids"]: np.array([part.tokens]),
            names["attention_mask"]: np.ones((1, end), np.int8),
            names["position_ids"]: np.arange(part.start, end)[None],
            LAST_POSITION: np.array([end - 1]),
            LENGTH: np.array(end),
            ROWS: np.arange(-rows, 0),
        }
        for name, value in values.items():
            if declared := self.inputs.get(name):
                # Multimodal rotary positions have a leading axis, along which text is the same.
                spread = np.broadcast_to(value, (*declared.shape[:-2], *value.shape))
                state.binding.bind_cpu_input(name, spread.astype(_INTEGERS[declared.type], order="C"))
        logits, offset = (self.logits, row * self._unwanted.size) if part.rows else (self._unwanted, 0)
        state.binding.bind_output(self.folder.logits_output, *logits.tensor(None, self._logits_shape(rows), offset))
