"""The runner that runs all parts of a step at once."""

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from onnxruntime import InferenceSession

from nibble_models.config import MAX_POSITIONS
from nibble_models.folder import Folder

from .buckets import Sizes, padded, table_width
from .graph import ROWS
from .memory import HOST, Buffer, run_options
from .packing import CUMULATIVE, PAST_LENGTHS, STATES, TABLE, Packing
from .runner import BLOCK_SIZE, SessionRunner
from .step import NONE, Caches, Layout, Part
from .storage import Storage

_ALIGNMENT = 4  # In int32.


class PackedRunner(SessionRunner):
    """A step's integers lie one after another in one buffer, the tokens first, and go to the device in one copy."""

    def __init__(self, session: InferenceSession, folder: Folder, packing: Packing) -> None:
        self._ids, self._positions = folder.token_inputs["input_ids"], folder.token_inputs["position_ids"]
        self._tables = {pool: TABLE.format(pool) for pool, states in enumerate(packing.caches.values()) if states}
        known = {self._ids, self._positions, ROWS, CUMULATIVE, PAST_LENGTHS, STATES, *self._tables.values()}
        super().__init__(session, folder, known)
        self._binding = session.io_binding()
        self._pools = [Storage(self, self._binding, states) for states in (*packing.caches.values(), packing.states)]
        caches = (Caches(window, pool.entry_bytes) for window, pool in zip(packing.caches, self._pools, strict=False))
        self.layout = Layout(BLOCK_SIZE, tuple(caches), self._pools[-1].entry_bytes or None)
        self.runs_ahead = {*self.places.values()} == {self.place} != {HOST}
        self.options = run_options(waits=not self.runs_ahead)
        self._step: tuple[int, int, int, int] | None = None  # The last one's sizes and table width, before padding.
        self._bound: dict[str, tuple[int, list[int]]] = {}

    def allocate(self, tokens: int, sequences: int, rows: int, spare_rows: int) -> None:
        self._most = Sizes(tokens, sequences, max(rows, 1))
        longest = min(self.folder.context_length, MAX_POSITIONS)
        self._most_width = table_width(longest // BLOCK_SIZE + 1)
        size = sum(self._size(name, shape) for name, shape in self._shapes(self._most, self._most_width).items())
        self._staged = np.zeros(size, np.int32)
        self._view = self._staged.data  # It takes a few values sooner than NumPy does.
        # A node that ONNX Runtime's CPU provider runs may want its input on the host.
        self._buffers = {place: Buffer(place, np.int32, [size]) for place in {*self.places.values()}}
        self.tokens, self.logits = self._buffers[self.place], self._new_logits(self._most.rows + spare_rows)

    def grow(self, pool: int, capacity: int) -> bool:
        if self.agreement and self.agreement.budget.is_tight:
            return self._pools[pool].allocate_once(capacity, self.place)
        return self._pools[pool].grow(capacity)

    def copy_block(self, pool: int, source: int, target: int) -> None:
        self._pools[pool].copy(source, target)

    def prepare(self, parts: Sequence[Part]) -> None:
        tokens, starts, rows, states = array("i"), array("i"), array("i"), array("i")
        bounds, longest = array("i", [0]), 0
        for new, start, wanted, _, source, target in parts:
            assert new
            tokens.extend(new)
            bounds.append(end := len(tokens))
            starts.append(start)
            if wanted == 1:
                rows.append(end - 1)
            else:
                rows.extend(range(end - wanted, end))
            states.append(source)
            states.append(target)
            if (length := start + len(new)) > longest:
                longest = length
        # A step that wants no logits computes one row.
        step = len(tokens), len(parts), len(rows) or 1, table_width(-(-longest // BLOCK_SIZE))
        if step != self._step:
            self._step = None  # In case this is interrupted.
            self._arrange(Sizes(*step[:3]), step[3])
            self._step = step
        view, offsets, width = self._view, self._offsets, step[3]
        view[: len(self._blank)] = self._blank
        bounds.extend(bounds[-1:] * (self._sizes.sequences - len(parts)))
        lists = {self._ids: tokens, CUMULATIVE: bounds, PAST_LENGTHS: starts, ROWS: rows, STATES: states}
        for name, values in lists.items():
            if (offset := offsets.get(name)) is not None:
                view[offset : offset + len(values)] = values
        for pool, name in self._tables.items():
            offset = offsets[name]
            for part in parts:
                table = part.tables[pool]
                table = table if len(table) <= width else table[:width]
                view[offset : offset + len(table)] = table
                offset += width
        if self._positions in offsets:
            self._stage_positions(parts)
        for buffer in self._buffers.values():
            buffer.send(self._sent)

    def run(self) -> None:
        self.session.run_with_iobinding(self._binding, self.options)

    def _stage_positions(self, parts: Sequence[Part]) -> None:
        """Multimodal rotary positions have a leading axis, along which text is the same."""
        offset, shape = self._bound[self._positions]
        staged = self._staged[offset : offset + self._size(self._positions, shape)].view(self._type(self._positions))
        positions = [position for part in parts for position in range(part.start, part.start + len(part.tokens))]
        staged[: math.prod(shape)].reshape(-1, shape[-1])[:, : len(positions)] = positions

    def _arrange(self, step: Sizes, width: int) -> None:
        """Gives each input its place for a step of new sizes, and binds those that have changed."""
        if any(size > most for size, most in zip((*step, width), (*self._most, self._most_width), strict=True)):
            raise ValueError(f"a step of {step} and {width} blocks exceeds {self._most} and {self._most_width}")
        is_split = bool(self.agreement and self.agreement.placement.host_experts)
        self._sizes = sizes = step if self._buffers.keys() == {HOST} else padded(step, self._most, is_split)
        shapes = self._shapes(sizes, width)
        *offsets, end = accumulate((self._size(name, shape) for name, shape in shapes.items()), initial=0)
        self._offsets, self._sent = dict(zip(shapes, offsets, strict=True)), self._staged[:end]
        blank = np.zeros(end, np.int32)
        first_none = min((self._offsets.get(name, end) for name in (STATES, *self._tables.values())), default=end)
        blank[first_none:] = NONE
        self._blank = blank.data
        for (name, shape), offset in zip(shapes.items(), offsets, strict=True):
            if self._bound.pop(name, None) != (offset, shape):
                buffer = self._buffers[self.places[name]]
                self._binding.bind_input(name, *buffer.tensor(self._type(name), shape, 4 * offset))
                if name == ROWS:
                    logits = self.logits.tensor(shape=self._logits_shape(sizes.rows))
                    self._binding.bind_output(self.folder.logits_output, *logits)
            self._bound[name] = offset, shape

    def _shapes(self, sizes: Sizes, width: int) -> dict[str, list[int]]:
        """In the buffer's order. Those that are padded with zeros come before those that are padded with NONE."""
        shapes = {
            name: [*(size if isinstance(size, int) else 1 for size in self.inputs[name].shape[:-1]), sizes.tokens]
            for name in (self._ids, self._positions)
            if name in self.inputs
        }
        batch = sizes.sequences
        shapes |= {ROWS: [sizes.rows], CUMULATIVE: [batch + 1], PAST_LENGTHS: [batch], STATES: [batch, 2]}
        shapes |= {name: [batch, width] for name in self._tables.values()}
        return {name: shape for name, shape in shapes.items() if name in self.inputs}

    def _type(self, name: str) -> type[np.int32 | np.int64]:
        return np.int64 if name == self._positions and self.inputs[name].type == "tensor(int64)" else np.int32

    def _size(self, name: str, shape: list[int]) -> int:
        """In int32."""
        count = math.prod(shape) * (2 if self._type(name) is np.int64 else 1)
        return count + -count % _ALIGNMENT
