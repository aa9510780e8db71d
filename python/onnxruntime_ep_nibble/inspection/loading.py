"""Loads a model on a device, and gathers what ONNX Runtime and the plugin say of its nodes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from .. import _count_threads
from .._log import VERBOSE, captured_log
from .._messages import cause_of
from ..nodes.reference import INPUT_NAMES
from .model import Model

Facts = dict[str, Any]
_NODE = r"(\w+) node '(.*?)': "


@dataclass
class NodeReport:
    name: str
    op: str
    taken: bool = False
    reason: str | None = None  # why it is not
    weights: Facts | None = None  # as the plugin understood them, if they are constant
    kernels: dict[int, list[str]] = field(default_factory=dict)  # by token count
    error: float | None = None  # against the reference
    tolerance: float | None = None
    failure: str | None = None  # of a run, or of the comparison

    def is_layer(self) -> bool:
        """Whether it is a QMoE, a MoE, a MatMulNBits, or a product with dequantized weights."""
        is_dequantized = "bits" in (self.weights or ()) or (self.reason or "").startswith("dequantized weights")
        return self.op in INPUT_NAMES or is_dequantized


def open_session(
    model: onnx.ModelProto, folder: Path, device: ort.OrtEpDevice, options: Mapping[str, str]
) -> ort.InferenceSession:
    """It logs verbosely, until it is released. `folder` holds the model's external weights."""
    settings = ort.SessionOptions()
    settings.log_severity_level = VERBOSE
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings.intra_op_num_threads = _count_threads(device)
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    settings.add_provider_for_devices([device], dict(options))
    return ort.InferenceSession(model.SerializeToString(), settings, enable_fallback=False)


def _facts(pairs: str) -> Facts:
    words = (pair.split("=") for pair in pairs.split())
    return {key: json.loads(text) if re.fullmatch(r"\d+|true|false", text) else text for key, text in words}


def _assignment(session: ort.InferenceSession, provider: str) -> list[NodeReport]:
    parts = session.get_provider_graph_assignment_info()
    placed = ((node, part.ep_name == provider) for part in parts for node in part.get_nodes())
    return [NodeReport(node.name, node.op_type, taken) for node, taken in placed]


def load(model: Model, device: ort.OrtEpDevice, options: Mapping[str, str]) -> tuple[list[NodeReport], str | None]:
    """Every node, and why the model does not load. If it does not, the declined nodes alone."""
    assigned, failure = [], None
    with captured_log() as log:
        try:
            assigned = _assignment(open_session(model.proto, model.weights_folder, device, options), device.ep_name)
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
            failure = cause_of(error)
    nodes = {node.name: node for node in assigned}
    for op, name, reason in re.findall(rf"{device.ep_name} declines {_NODE}(.*?)(?:\x1b\[m)?$", log.text, re.MULTILINE):
        nodes.setdefault(name, NodeReport(name, op)).reason = reason
    for op, name, pairs in re.findall(rf"{_NODE}loaded ([\w= ]+)", "" if failure else log.text):
        node = nodes.setdefault(name, NodeReport(name, op))
        node.taken, node.weights = True, _facts(pairs)
    order = {name: place for place, name in enumerate(model.nodes)}
    return sorted(nodes.values(), key=lambda node: order.get(node.name, len(order))), failure
