"""Runs a decoder's steps in ONNX Runtime. It decides nothing: the scheduler says which steps to run."""

from collections.abc import Sequence

import numpy as np
from onnxruntime import InferenceSession, OrtValue, RunOptions

from nibble_models.errors import ModelError
from nibble_models.folder import GENAI_FILE, Folder

from .._log import FATAL
from .graph import LAST_POSITION, LENGTH, ROWS
from .memory import HOST, Buffer, float_type, inputs_of_nibble, places
from .saving import Copies
from .sharing import sort_states
from .state import CarriedState, RecurrentStates, SharedCache

# As NibbleCursor of nibble_sampling.h.
CURSOR = np.dtype([("token", "<i4"), ("last_position", "<i4"), ("length", "<i4")])
_INTEGERS = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}


def run_options(waits: bool) -> RunOptions:
    options = RunOptions()
    options.log_severity_level = FATAL  # Errors arrive as exceptions.
    # The default. Without the entry, ONNX Runtime's Python layer raises and catches an exception in every step.
    options.add_run_config_entry("gpu_graph_id", "0")
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    return options


class Runner:
    """A session of an adapted graph, and what it asks of its caller."""

    def __init__(self, session: InferenceSession, folder: Folder) -> None:
        self.session, self.folder = session, folder
        self.inputs = {value.name: value for value in session.get_inputs()}
        self._require_known_inputs()
        self.places = places(session)
        self.place = self.places[folder.logits_output]
        logits = next(value for value in session.get_outputs() if value.name == folder.logits_output)
        self.logits_type = float_type(logits)
        self.vocabulary: int = logits.shape[2] if isinstance(logits.shape[2], int) else folder.vocab_size
        self.gives_every_row = ROWS in self.inputs
        self.states = sort_states(folder, self.places, self.place, inputs_of_nibble(session))
        self.reads_cursor = self._reads_only_the_cursor()
        # Then a step needs nothing from the host, and can be queued before the one before it has ended.
        self.runs_ahead = self.reads_cursor and {*self.places.values()} == {self.place} != {HOST}
        self.options = run_options(waits=not self.runs_ahead)

    def _require_known_inputs(self) -> None:
        """The folder's sizes stand in for those that the graph leaves open, so they must be those of some layer."""
        folder = self.folder
        known = {ROWS, LAST_POSITION, LENGTH, *folder.token_inputs.values(), *(names.past for names in folder.states)}
        if unknown := sorted(self.inputs.keys() - known):
            raise ModelError(f"{folder.graph} has inputs that Nibble cannot fill: {', '.join(unknown)}")
        caches = [self.inputs[names.past] for names in folder.states if names.is_cache and names.past in self.inputs]
        sizes = [folder.cache_sizes(cache.shape) for cache in caches]
        for axis, (key, size) in enumerate([("num_key_value_heads", folder.kv_heads), ("head_size", folder.head_size)]):
            if caches and all(each[axis] != size for each in sizes):
                name, shape = caches[0].name, caches[0].shape
                raise ModelError(f"{GENAI_FILE}: {key} is {size}, but the graph's {name} has shape {shape}")

    def _reads_only_the_cursor(self) -> bool:
        held = {names.past for states in (*self.states.caches.values(), self.states.in_place) for names in states}
        others = self.inputs.keys() - held - {ROWS}
        return others - {LAST_POSITION, LENGTH} == {self.folder.token_inputs["input_ids"]} and all(
            self.inputs[name].type == "tensor(int32)" and self.places[name] == self.place for name in others
        )


class Slot:
    """The memory of one sequence. It keeps its addresses from step to step, which lets the provider replay a step."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._binding = binding = runner.session.io_binding()
        self.length = self.capacity = 0
        self.cursor = Buffer(runner.place, CURSOR, [1])
        self.logits = self.last_logits = Buffer(runner.place, runner.logits_type, [1, 1, runner.vocabulary])
        self._rows = self._last_row = Buffer.holding(runner.places.get(ROWS, HOST), np.array([-1], np.int32))
        self._tokens = Buffer(runner.place, np.int32, [0])  # A prompt's.
        self._is_reading = False  # Whether the binding has those, and not the cursor's.
        self._bind_rows(1)  # The binding lists its outputs in the order in which they were first bound.
        inputs, places, folder, states = runner.inputs, runner.places, runner.folder, runner.states
        self._carried = [CarriedState(binding, inputs[n.past], places[n.past], n, folder) for n in states.carried]
        self.caches = [SharedCache(binding, inputs[n], places[n], each, folder) for n, each in states.caches.items()]
        recurrent = [RecurrentStates(binding, inputs, runner.place, states.in_place)] if states.in_place else []
        self.buffered: list[SharedCache | RecurrentStates] = [*self.caches, *recurrent]
        self.copies = Copies([*self.buffered, *self._carried], states.remembers)

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            for cache in self.caches:
                cache.reserve(capacity)
            self.capacity = capacity

    def go_back(self, length: int, multiple_of: int = 1) -> int:
        """Cuts the sequence to `length`, or further if its state cannot go on from there. Returns its new length."""
        self.length = self.copies.go_back(self.length, length, multiple_of)
        return self.length

    def read(self, tokens: Sequence[int], rows: int = 1) -> None:
        """Appends `tokens`. `logits` then follow each of the last `rows` of them."""
        runner, end = self._runner, self.length + len(tokens)
        self.cursor.write(np.array([(0, end - 1, end)], CURSOR))
        self._bind_rows(rows)
        if runner.reads_cursor:
            if len(tokens) > self._tokens.shape[0]:
                self._tokens = Buffer(runner.place, np.int32, [len(tokens)])
            self._tokens.write(np.resize(np.array(tokens, np.int32), self._tokens.shape))
            self._is_reading = True
            self._binding.bind_input(
                runner.folder.token_inputs["input_ids"], *self._tokens.tensor(shape=[1, len(tokens)])
            )
            if LENGTH in runner.inputs:  # A model without attention has no use for it.
                self._binding.bind_input(LAST_POSITION, *self.cursor.tensor(np.int32, [1], offset=4))
                self._binding.bind_input(LENGTH, *self.cursor.tensor(np.int32, [], offset=8))
        else:
            self._bind_from_host(tokens)
        self._run(len(tokens))

    def advance(self, token: int | None = None) -> None:
        """Appends the token that the sampler has put into the cursor. Give it unless the runner runs ahead."""
        runner = self._runner
        if not runner.reads_cursor:
            assert token is not None
            self._bind_from_host([token])
        elif self._is_reading:
            self._binding.bind_input(runner.folder.token_inputs["input_ids"], *self.cursor.tensor(np.int32, [1, 1]))
            self._is_reading = False
        self._run(1)

    def _bind_rows(self, rows: int) -> None:
        runner = self._runner
        self._rows, self.logits = self._last_row, self.last_logits
        if rows > 1:
            self._rows = Buffer.holding(self._last_row.place, np.arange(-rows, 0, dtype=np.int32))
            self.logits = Buffer(runner.place, runner.logits_type, [1, rows, runner.vocabulary])
        if runner.gives_every_row:
            self._binding.bind_input(ROWS, *self._rows.tensor())
        self._binding.bind_output(runner.folder.logits_output, *self.logits.tensor())

    def _bind_from_host(self, tokens: Sequence[int]) -> None:
        names, end = self._runner.folder.token_inputs, self.length + len(tokens)
        values = {
            names["input_ids"]: np.array([tokens]),
            names["attention_mask"]: np.ones((1, end), np.int8),
            names["position_ids"]: np.arange(self.length, end)[None],
            LAST_POSITION: np.array([end - 1]),
            LENGTH: np.array(end),
        }
        for name, value in values.items():
            if declared := self._runner.inputs.get(name):
                # Multimodal rotary positions have a leading axis, along which text is the same.
                spread = np.broadcast_to(value, (*declared.shape[:-2], *value.shape))
                self._binding.bind_cpu_input(name, spread.astype(_INTEGERS[declared.type], order="C"))

    def _run(self, tokens: int) -> None:
        self.copies.before_step(self.length, tokens)
        self._runner.session.run_with_iobinding(self._binding, self._runner.options)
        self.length += tokens
        if self._carried:
            outputs = self._binding.get_outputs_as_ortvaluevector()  # `get_outputs` would wrap every cache too.
            values = [OrtValue(outputs[1 + index]) for index in range(len(self._carried))]
            for state, value in zip(self._carried, values, strict=True):
                state.carry(value)
