"""Times a workload through ONNX Runtime sessions: ours, and ORT's own kernels.

A figure is the median wall time of a Run, divided by the number of layers. Inputs and outputs stay on the device.
Every peer must write finite outputs. Ours must also match the float64 reference on sampled rows of the timed runs.
"""

from __future__ import annotations

import functools
import gc
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from .._log import FATAL, VERBOSE, captured_log
from .._runtime import Buffer, Target, bind, ort_release, usable_threads
from ..nodes.graph import Graph, onnx_type
from ..nodes.layers import Dense, Tensors, fed
from ..nodes.reference import Array, evaluate, tolerance, worst_row_error
from .figures import Row
from .timing import median_of, wall_microseconds
from .workloads import Workload


@dataclass(frozen=True)
class Entry:
    """One way to run a workload."""

    name: str
    attributes: dict[str, Any] = field(default_factory=dict)  # changes to each node; None removes one
    config: dict[str, str] = field(default_factory=dict)


def ort_has_qmoe_levels() -> bool:
    """Without `accuracy_level`, ORT's QMoE has only its default precision."""
    return ort_release() >= (1, 32)


def plugin_options(workload: Workload, variant: str | None) -> dict[str, str]:
    return {"accuracy_level": str(4 * workload.w4a8)} | ({"variant": variant} if variant else {})


def entries(peer: str, backend: str, workload: Workload) -> list[Entry]:
    """None where the peer has no such kernel."""
    layer = workload.layer
    if not peer.startswith("ort"):
        return [Entry(peer)]
    if backend == "cpu":
        if isinstance(layer, Dense) or ort_has_qmoe_levels():
            return [Entry("ort-cpu", {"accuracy_level": 4 * workload.w4a8})]
        return [] if workload.w4a8 else [Entry("ort-cpu")]
    if workload.w4a8:
        return []
    # The weights are random bytes, so they serve for any order that ORT takes them to be in.
    if peer == "ort":
        return [Entry("ort-cuda", {"weights_prepacked": None})]
    if not isinstance(layer, Dense):
        return []
    orders = {"sm80": 1} | ({"sm90": 2} if layer.block >= 64 else {})
    config = {"ep.cuda.fpa_intb_gemm": "1"}
    return [Entry(f"ort-cuda-{name}-packed", {"weight_prepacked": order}, config) for name, order in orders.items()]


class Fixture:
    """A workload's weights, its inputs, and the answers for some of their rows."""

    def __init__(self, workload: Workload) -> None:
        self.workload, rng = workload, np.random.default_rng(0)
        self._node = workload.layer.node(rng)
        # Repeated to fill the input. Its length is prime, so that no two rows are the same.
        noise = rng.standard_normal(1_000_003, np.float32).astype(workload.layer.dtype)
        self._x = np.resize(noise, (max(workload.rows), workload.widths[0]))
        self._checked_layers = sorted({0, workload.layers - 1})
        self._sampled = {rows: np.unique([0, rng.integers(rows), rows - 1]) for rows in workload.rows}

    def _wires(self, index: int) -> dict[str, str]:
        return (
            {"A": "x"} if isinstance(self.workload.layer, Dense) else {"input": "x", "router_probs": f"logits{index}"}
        )

    def inputs(self, rows: int) -> Tensors:
        routed = range(0 if isinstance(self.workload.layer, Dense) else self.workload.layers)
        return {"x": self._x[:rows]} | {f"logits{index}": self.workload.logits(rows, index) for index in routed}

    def write_model(self, folder: Path, changes: dict[str, Any]) -> bytes | Path:
        attributes = {name: value for name, value in (self._node.attributes | changes).items() if value is not None}
        graph, node = Graph(folder), replace(self._node, attributes=attributes)
        for name, like in self.inputs(1).items():
            graph.input(name, like)
        for index in range(self.workload.layers):
            graph.add(f"layer{index}", node, self._wires(index), f"y{index}")
            graph.output(f"y{index}", self.workload.layer.dtype)
        return graph.model()

    @functools.cached_property
    def _answers(self) -> dict[tuple[int, int], Array]:
        """By row count and layer. One call serves all, because decoding the weights is most of its cost."""
        samples = {}
        for rows, picks in self._sampled.items():
            inputs = self.inputs(rows)
            for index in self._checked_layers:
                samples[rows, index] = {role: inputs[name][picks] for role, name in self._wires(index).items()}
        feeds = {role: np.concatenate([sample[role] for sample in samples.values()]) for role in self._wires(0)}
        ends = np.cumsum([len(self._sampled[rows]) for rows, _ in samples])
        return dict(zip(samples, np.split(evaluate(fed(self._node, feeds)), ends[:-1]), strict=True))

    def time(self, target: Target, session: ort.InferenceSession, name: str, rows: int) -> Row:
        dtype, shape = self.workload.layer.dtype, (rows, self.workload.widths[1])
        inputs = {name: Buffer.holding(target, values) for name, values in self.inputs(rows).items()}
        checked = {f"y{index}": Buffer(target, dtype, shape) for index in self._checked_layers}
        binding = bind(session, inputs, checked)
        for unchecked in {f"y{index}" for index in range(self.workload.layers)} - checked.keys():
            blank = ort.OrtValue.ortvalue_from_shape_and_type(shape, onnx_type(dtype), *target.memory)
            binding.bind_ortvalue_output(unchecked, blank)
        options, variants = _run_options(rows), []

        def run(options: ort.RunOptions = options) -> None:
            session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()

        def measure(number: int) -> float:
            if number > 0 or target.route == "ort":
                return wall_microseconds(run)
            with captured_log() as log:
                microseconds = wall_microseconds(lambda: run(_run_options(rows, VERBOSE)))
            variants.extend(log.variants())
            for output in checked.values():
                output.write(None)  # so that what is checked comes from replays, if there is a CUDA graph
            return microseconds

        figure = self.workload.figure(name, rows, median_of(measure))
        found = [output.read() for output in checked.values()]
        if not all(np.isfinite(output).all() for output in found):
            raise ArithmeticError("part of an output is not finite, or was not written")
        if target.route == "ort":
            return figure
        return figure | {"error": float(f"{self._error(target, rows, found):.2g}"), "variants": variants}

    def _error(self, target: Target, rows: int, found: list[Array]) -> float:
        expected = np.stack([self._answers[rows, index] for index in self._checked_layers])
        error = worst_row_error(np.stack([output[self._sampled[rows]] for output in found]), expected)
        bound = tolerance(found[0].dtype, on_gpu=target.on_gpu, int8_activations=self.workload.w4a8)
        if not error <= bound:
            raise ArithmeticError(f"the worst sampled row is off by {error:.1e}, above {bound:.0e}")
        return error


def _run_options(rows: int, log_level: int = FATAL) -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = log_level
    options.add_run_config_entry("gpu_graph_id", str(rows))  # each row count has its own CUDA graph
    return options


_kept: list[Fixture] = []


def _fixture(workload: Workload) -> Fixture:
    """The last one is kept for the next peer, because the reference is slow."""
    if not _kept or _kept[0].workload != workload:
        _kept[:] = [Fixture(workload)]
    return _kept[0]


def time_entry(
    target: Target, entry: Entry, workload: Workload, variant: str | None, folder: Path
) -> Iterator[Row | Exception]:
    """A wrong answer at one row count is yielded, so that the others are still timed."""
    gc.collect()  # a session that failed may be held by its traceback
    target.require()
    fixture = _fixture(workload)
    options, threads = plugin_options(workload, variant), usable_threads()
    with tempfile.TemporaryDirectory(dir=folder) as own:
        model = fixture.write_model(Path(own), entry.attributes)
        session = target.session(
            model, options, config=entry.config, log_level=FATAL, threads=threads, cuda_graphs=True
        )
        for rows in workload.rows:
            try:
                yield fixture.time(target, session, entry.name, rows)
            except ArithmeticError as error:
                yield ArithmeticError(f"at {rows} tokens, {error}")
