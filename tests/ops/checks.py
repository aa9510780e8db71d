"""Runs one node on a target and judges what comes back."""

import re
from dataclasses import replace

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import fed
from onnxruntime_ep_nibble.nodes.reference import evaluate, tolerance, worst_row_error

from ..targets import Target
from .widening import widened_bits

NODE_NAME = "/layer.7/under_test"
W4A8 = "w4a8_"  # starts the names of the GPU variants that round activations to int8
# ORT raises a class per status code, and they share no base but Exception.
ORT_ERRORS = (RuntimeError, *(c for c in vars(ort_state).values() if isinstance(c, type) and issubclass(c, Exception)))


def model_of(node, feeds, fixed_axes=1, folder=None):
    """A model of one node. Its inputs are named x0, x1, ... in the order of `feeds`, and its output y."""
    graph = Graph(folder)
    wires = {role: f"x{index}" for index, role in enumerate(feeds)}
    for role, name in wires.items():
        graph.input(name, feeds[role], fixed_axes=fixed_axes)
    graph.add(NODE_NAME, node, wires, "y")
    graph.output("y", fed(node, feeds).activations.dtype)
    return graph.model()


def run(target, session, node, feeds, skew=0):
    """Runs a model from `model_of` on tensors in the target's own memory, into a poisoned output."""
    x = fed(node, feeds).activations
    inputs = {f"x{index}": Buffer.holding(target, values, skew) for index, values in enumerate(feeds.values())}
    output = Buffer(target, x.dtype, (*x.shape[:-1], node.attributes.get("N", x.shape[-1])), skew=skew)
    binding = bind(session, inputs, {"y": output})
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return output.read()


def assert_close(found, expected, bound, label=""):
    """Rows for which NaN is expected must be all NaN, and the others within `bound`."""
    found = found.astype(np.float64)
    nan_rows = np.isnan(expected).any(axis=-1)
    assert np.isnan(found[nan_rows]).all(), f"{label}: a row that must be NaN holds numbers"
    found, expected = found[~nan_rows], expected[~nan_rows]
    error = worst_row_error(found, expected)
    assert error <= bound, f"{label}: worst row error {error:.2e} > {bound:.0e}; {_where(found, expected, bound)}"


def _where(found, expected, bound):
    """The pattern of wrong rows and columns usually shows which part of a kernel is at fault."""
    wrong = ~(np.abs(found - expected) <= bound * np.sqrt(np.mean(expected**2, axis=1, keepdims=True)))
    rows, columns = np.flatnonzero(wrong.any(axis=1)), np.flatnonzero(wrong.any(axis=0))
    row, column = np.argwhere(wrong)[0]
    return (
        f"{len(rows)} of {len(found)} rows {rows[:6]}, {len(columns)} of {found.shape[1]} columns {columns[:6]}, "
        f"{np.isnan(found).sum()} NaN; [{row}, {column}] is {found[row, column]:.5g}, not {expected[row, column]:.5g}"
    )


def assert_matches(target, session, node, feeds):
    found = run(target, session, node, feeds)
    assert_close(found, evaluate(fed(node, feeds)), tolerance(found.dtype, on_gpu=target.on_gpu))


def assert_names(message, *causes):
    for cause in causes:
        assert re.search(cause, str(message)), f"/{cause}/ is not in: {message}"


class Trial:
    """A case's data and answers, ready to be run with any variant."""

    def __init__(self, case):
        self.case = case
        self.node, self.runs = case.build()
        self.model = model_of(self.node, self.runs[0])
        layout = case.options.get("weights_layout")
        self.answers = [evaluate(fed(self.node, feeds), layout) for feeds in self.runs]

    def check(self, target, variant=None):
        options = self.case.options | ({"variant": variant} if variant else {})
        config = {"session.intra_op.allow_spinning": "0"} | self.case.config
        with captured_log() as log:
            session = target.session(self.model, options, config=config, log_level=VERBOSE)
            outputs = [run(target, session, self.node, feeds, self.case.skew) for feeds in self.runs]
            del session  # its last lines belong in this log
        ran = set(log.variants())
        judged = slice(self.case.unspecified_rows, None)
        for found, expected in zip(outputs, self.answers, strict=True):
            label = f"{variant or '+'.join(sorted(ran))} at {expected.shape}"
            assert_close(found[judged], expected[judged], self._bound(target, ran), label)
        if target.route != "ort":
            assert ran, "the log shows no kernel of ours"
            assert ran <= set([variant] if variant else self.variants(target)), f"{variant}: {ran} ran"

    def variants(self, target):
        """Those that can be forced on this node, and that the planner may choose."""
        layer = self.case.layer
        if not target.on_gpu or self._needs_cpu:
            return Target("cpu", "ep").variants()
        bits = widened_bits(fed(self.node, self.runs[0]))
        families = ("quant_",) if bits else ("float_",)
        hopper = r"hopper_\w+_k" if bits else r"hopper_\w+_s"
        if self._level == 4 and bits == 4 and (layer.block or 32) >= 32:
            families += (W4A8,)
        return [name for name in target.variants() if name.startswith(families) or re.match(hopper, name)]

    @property
    def _level(self):
        return int(self.case.options.get("accuracy_level", self.node.attributes.get("accuracy_level", 0)))

    @property
    def _needs_cpu(self):
        return self._level == 1 and self.case.layer.dtype == np.float32

    def _bound(self, target, ran):
        if self.case.exact:
            return 0.0
        rounded = self._level == 4 and (not target.on_gpu or any(name.startswith(W4A8) for name in ran))
        return tolerance(self.case.layer.dtype, on_gpu=target.on_gpu and not self._needs_cpu, int8_activations=rounded)


def with_attributes(layer, **attributes):
    return replace(layer, attributes=layer.attributes | attributes)
