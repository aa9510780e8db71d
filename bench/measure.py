"""Times one workload.

A figure is the median wall time of a Run, divided by the number of layers. Inputs and outputs stay on the device.
It is reported only if sampled rows of the timed runs' outputs match the float64 reference.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tests.ops.graph import Graph
from tests.ops.layers import Dense, Tensors, fed
from tests.ops.reference import Array, evaluate, tolerance, worst_row_error
from tests.ops.runtime import VERBOSE, Buffer, Target, bind, captured_log

from .workloads import Workload

WARM_UP_RUNS, TIMED_RUNS, FEWEST_TIMED_RUNS = 6, 15, 3
# A slow cell stops warming up, and then timing, after this long.
PATIENCE_SECONDS = 0.25


@dataclass(frozen=True)
class Timing:
    microseconds: float
    error: float
    variants: list[str]


class Fixture:
    """A workload's model on disk, its inputs, and the answers for some of their rows."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, rng = workload, np.random.default_rng(0)
        self._node = workload.layer.node(rng)
        # Repeated to fill the input. Its length is prime, so that no two rows are the same.
        noise = rng.standard_normal(1_000_003, np.float32).astype(workload.layer.dtype)
        self._x = np.resize(noise, (max(workload.rows), workload.widths[0]))
        self.model = self._write_model(folder)
        self._checked_layers = sorted({0, workload.layers - 1})
        self._sampled = {rows: np.unique([0, rng.integers(rows), rows - 1]) for rows in workload.rows}
        self._answers = self._evaluate_samples()

    def _wires(self, index: int) -> dict[str, str]:
        return (
            {"A": "x"} if isinstance(self.workload.layer, Dense) else {"input": "x", "router_probs": f"logits{index}"}
        )

    def _inputs(self, rows: int) -> Tensors:
        routed = range(0 if isinstance(self.workload.layer, Dense) else self.workload.layers)
        return {"x": self._x[:rows]} | {f"logits{index}": self.workload.logits(rows, index) for index in routed}

    def _write_model(self, folder: Path) -> bytes | Path:
        graph = Graph(folder)
        for name, like in self._inputs(1).items():
            graph.input(name, like)
        for index in range(self.workload.layers):
            graph.add(f"layer{index}", self._node, self._wires(index), f"y{index}")
            graph.output(f"y{index}", self.workload.layer.dtype)
        return graph.model()

    def _evaluate_samples(self) -> dict[tuple[int, int], Array]:
        """By row count and layer. One call serves all, because decoding the weights is most of its cost."""
        samples = {}
        for rows, picks in self._sampled.items():
            inputs = self._inputs(rows)
            for index in self._checked_layers:
                samples[rows, index] = {role: inputs[name][picks] for role, name in self._wires(index).items()}
        feeds = {role: np.concatenate([sample[role] for sample in samples.values()]) for role in self._wires(0)}
        ends = np.cumsum([len(self._sampled[rows]) for rows, _ in samples])
        return dict(zip(samples, np.split(evaluate(fed(self._node, feeds)), ends[:-1]), strict=True))

    def time(self, target: Target, session: ort.InferenceSession, rows: int) -> Timing:
        dtype, shape = self.workload.layer.dtype, (rows, self.workload.widths[1])
        inputs = {name: Buffer.holding(target, values) for name, values in self._inputs(rows).items()}
        checked = {f"y{index}": Buffer(target, dtype, shape) for index in self._checked_layers}
        binding = bind(session, inputs, checked)
        for name in {f"y{index}" for index in range(self.workload.layers)} - checked.keys():
            blank = ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype.type, target.memory)
            binding.bind_ortvalue_output(name, blank)

        def run(options: ort.RunOptions) -> None:
            session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()

        quiet, verbose = _run_options(rows), _run_options(rows)
        verbose.log_severity_level = VERBOSE
        with captured_log() as log:
            run(verbose)
        for output in checked.values():
            output.write(None)  # so that what is checked comes from replays, if there is a CUDA graph
        _durations(lambda: run(quiet), 0, WARM_UP_RUNS)
        seconds = statistics.median(_durations(lambda: run(quiet), FEWEST_TIMED_RUNS, TIMED_RUNS))
        return Timing(seconds * 1e6 / self.workload.layers, self._check(target, rows, checked), log.variants())

    def _check(self, target: Target, rows: int, outputs: dict[str, Buffer]) -> float:
        found = [outputs[f"y{index}"].read() for index in self._checked_layers]
        if not all(np.isfinite(output).all() for output in found):
            raise ArithmeticError("part of an output is not finite, or was not written")
        expected = np.stack([self._answers[rows, index] for index in self._checked_layers])
        error = worst_row_error(np.stack([output[self._sampled[rows]] for output in found]), expected)
        bound = tolerance(found[0].dtype, on_gpu=target.on_gpu, int8_activations=self.workload.accuracy_level == 4)
        if error > bound:
            raise ArithmeticError(f"the worst sampled row is off by {error:.1e}, above {bound:.0e}")
        return error


def _run_options(rows: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(rows))  # each row count has its own CUDA graph
    return options


def _durations(run: Callable[[], None], fewest: int, most: int) -> list[float]:
    durations: list[float] = []
    while len(durations) < fewest or (len(durations) < most and sum(durations) < PATIENCE_SECONDS):
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations
