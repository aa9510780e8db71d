"""Runs one of a model's nodes alone, with its own weights, on random activations."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from .._log import captured_log
from .._messages import cause_of
from .._runtime import Buffer, Target, bind
from ..engine.links import attributes
from ..nodes.graph import onnx_type
from ..nodes.layers import Tensors
from ..nodes.reference import INPUT_NAMES, Array, Node, evaluate, tolerance
from .loading import Facts, NodeReport, open_session
from .model import Model

_ACTIVATIONS = {"A", "input", "router_probs", "router_weights"}
_SAMPLED_ROWS = 4  # of each run; the reference is slow


def can_probe(model: Model, report: NodeReport) -> bool:
    """Not if an optimizer made the node, or computed its weights."""
    if report.weights is None or (node := model.original(report.name)) is None:
        return False
    return _weight_names(model, node) <= model.constants.keys()


def _roles(node: NodeProto) -> Sequence[str]:
    """A Gemm runs without its input C, which need not be constant."""
    return INPUT_NAMES.get(node.op_type, ("A", "B"))[: len(node.input)]


def _weight_names(model: Model, node: NodeProto) -> set[str]:
    chain = model.dequantizing(node)
    read = {name for role, name in zip(_roles(node), node.input, strict=False) if role not in _ACTIVATIONS}
    return read.union(*(step.input for step in chain)).difference([""], *(step.output for step in chain))


class Probe:
    def __init__(self, model: Model, original: NodeProto, facts: Facts, options: Mapping[str, str]) -> None:
        self._folder, self._facts, self._options = model.weights_folder, facts, options
        self._dtype = np.dtype(facts["type"])
        self._node = node = copy.deepcopy(original)
        self._chain = model.dequantizing(original)
        del node.input[len(_roles(node)) :]
        self._widths: dict[str, int] = {}
        for place, role in enumerate(_roles(node)):
            if node.input[place] and role in _ACTIVATIONS:
                node.input[place] = role
                self._widths[role] = facts[{"A": "k", "input": "hidden"}.get(role, "experts")]
        node.output[0] = "y"
        self._weights = [model.constants[name] for name in _weight_names(model, original)]
        kind = onnx_type(self._dtype)
        inputs = [helper.make_tensor_value_info(role, kind, [None, width]) for role, width in self._widths.items()]
        outputs = [helper.make_tensor_value_info("y", kind, None)]
        graph = helper.make_graph([*self._chain, node], "probe", inputs, outputs, self._weights)
        self._model = helper.make_model(
            graph, opset_imports=model.proto.opset_import, ir_version=model.proto.ir_version
        )

    def _feeds(self, tokens: int) -> Tensors:
        random = np.random.default_rng(tokens)
        feeds = {role: random.standard_normal((tokens, width), np.float32) for role, width in self._widths.items()}
        if "router_weights" in feeds:  # They may be divided by their sum.
            feeds["router_weights"] = np.exp(feeds["router_weights"])
        return {role: values.astype(self._dtype) for role, values in feeds.items()}

    def _run(self, session: ort.InferenceSession, tokens: int) -> Array:
        host = Target("cpu", "ep")
        inputs = {role: Buffer.holding(host, values) for role, values in self._feeds(tokens).items()}
        output = Buffer(host, self._dtype, (tokens, self._facts.get("n") or self._facts["hidden"]))
        binding = bind(session, inputs, {"y": output})
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return output.read()

    def fill(self, report: NodeReport, device: ort.OrtEpDevice, token_counts: Sequence[int], verify: bool) -> None:
        """Notes in `report` the kernels that ran and, with `verify`, their error."""
        outputs = []
        with captured_log():
            try:
                session = open_session(self._model, self._folder, device, self._options)
                for tokens in token_counts:
                    with captured_log() as log:
                        outputs.append(self._run(session, tokens))
                    report.kernels[tokens] = log.variants()
                del session
            except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
                report.failure = cause_of(error)
        if verify and not report.failure:
            self._compare(report, outputs, on_gpu="Cpu" not in device.ep_name)

    def _compare(self, report: NodeReport, outputs: list[Array], on_gpu: bool) -> None:
        if not all(np.isfinite(output).all() for output in outputs):
            report.failure = "its output is not finite"
            return
        runs = [self._feeds(len(output)) for output in outputs]
        values = {role: _sampled([feeds[role] for feeds in runs]) for role in self._widths}
        # Reading external data stores it in the tensor, where a whole model's would pile up: hence the copy.
        values |= {each.name: numpy_helper.to_array(each, str(self._folder)) for each in copy.deepcopy(self._weights)}
        expected = self._expected(values)
        # A row of few channels can cancel to nothing, so none counts as smaller than a typical one.
        sizes = np.linalg.norm(expected, axis=1)
        sizes = np.maximum(sizes, max(np.sqrt(np.mean(sizes**2)), 1e-100))
        error = float(np.max(np.linalg.norm(_sampled(outputs).astype(np.float64) - expected, axis=1) / sizes))
        report.tolerance = tolerance(self._dtype, on_gpu=on_gpu, int8_activations=self._facts["int8_activations"])
        report.error = error if np.isfinite(error) else None
        if not error <= report.tolerance:
            report.failure = f"it is off the reference by {error:.1e}, above {report.tolerance:.0e}"

    def _expected(self, values: dict[str, Array]) -> Array:
        if not self._chain:
            return evaluate(Node.from_onnx(self._node, values), self._options.get("weights_layout"))
        outputs = [helper.make_empty_tensor_value_info(self._node.input[1])]
        # Older opsets mean the same, and have no evaluator.
        evaluator = ReferenceEvaluator(helper.make_graph(self._chain, "weights", [], outputs), {"": 25})
        [weights] = np.asarray(evaluator.run(None, values), np.float64)
        is_transposed = attributes(self._node).get("transB")
        return np.asarray(values["A"].astype(np.float64) @ (weights.T if is_transposed else weights))


def _sampled(runs: Sequence[Array]) -> Array:
    return np.concatenate([rows[np.unique(np.linspace(0, len(rows) - 1, _SAMPLED_ROWS, dtype=int))] for rows in runs])
