"""Everything that `nibble inspect` finds. The fields are those of its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnxruntime as ort
from tqdm import tqdm

from .. import _choose, _devices
from .._log import FATAL
from ..engine.planning import Wishes
from .forecast import Forecast, forecast
from .loading import NodeReport, load
from .model import Model
from .probe import Probe, can_probe


@dataclass
class OtherNodes:
    """Nodes of one type, other than layers, that share a fate."""

    op: str
    taken: bool
    reason: str | None  # why they are not, if the plugin says
    count: int


@dataclass
class DeviceReport:
    device: str
    name: str
    failure: str | None  # why the model does not load
    plugin_bytes: int  # the weights of the plugin's nodes, in the device's memory
    other_bytes: int  # the weights of the nodes that ONNX Runtime keeps, in the host's
    nodes: list[NodeReport]
    other_nodes: list[OtherNodes]


@dataclass
class Report:
    model: str
    weight_bytes: int
    cache_bytes_per_token: int | None
    verified: bool
    placement: Forecast | None
    devices: list[DeviceReport]

    def faults(self) -> Iterator[str]:
        if self.placement and self.placement.refusal:
            yield self.placement.refusal
        for device in self.devices:
            if device.failure:
                yield f"the model does not load on {device.device}: {device.failure}"
            yield from (f"{node.name} on {device.device}: {node.failure}" for node in device.nodes if node.failure)


def examine(
    model: Model,
    only: str | None,
    options: Mapping[str, str],
    wishes: Wishes,
    token_counts: Sequence[int],
    verify: bool,
) -> Report:
    """Unless it is to be verified, a model under a cap or larger than the GPU is not loaded."""
    ort.set_default_logger_severity(FATAL)
    reports, devices = [], _devices() if only is None else dict([_choose(only)])
    placement = forecast(model, next((name for name in devices if name.startswith("cuda")), None), options, wishes)
    if placement and (placement.refusal or (not verify and (placement.uses_host or "gpu_memory" in options))):
        devices = {}
    else:
        model.require_own_weights()
    for name, device in devices.items():
        everything, failure = load(model, device, options)
        nodes = [node for node in everything if node.is_layer()]
        _probe_all(model, nodes, device, options, token_counts, verify)
        repacked = {node.name: node.weights["bytes"] for node in nodes if node.weights}
        copied, left = _other_bytes(model, everything, set(repacked))
        sizes = sum(repacked.values()) + copied, left
        fates = Counter((node.op, node.taken, node.reason) for node in everything if not node.is_layer())
        others = [OtherNodes(*fate, count) for fate, count in fates.most_common()]
        reports.append(DeviceReport(name, device.ep_metadata["name"], failure, *sizes, nodes, others))
    return Report(str(model.path), model.weight_bytes(), model.cache_bytes_per_token(), verify, placement, reports)


def _other_bytes(model: Model, nodes: list[NodeReport], repacked: set[str]) -> tuple[int, int]:
    """ONNX Runtime gives each reader of a DequantizeLinear a copy of it, and may keep some of the copies."""
    kept = {node.name.partition("/duplicated")[0] for node in nodes if node.op == "DequantizeLinear" and not node.taken}
    chains = {step.name for layer in filter(None, map(model.original, repacked)) for step in model.dequantizing(layer)}
    ours = {node.name: node.taken for node in nodes} | dict.fromkeys(kept, False)
    return model.bytes_read_outside(repacked | (chains - kept), ours)


def _probe_all(
    model: Model,
    nodes: list[NodeReport],
    device: ort.OrtEpDevice,
    options: Mapping[str, str],
    token_counts: Sequence[int],
    verify: bool,
) -> None:
    """Nodes of the same sizes and attributes get the same kernels, so unless they are verified only one is run."""
    first_of_kind: dict[str, NodeReport] = {}
    for node in tqdm([node for node in nodes if can_probe(model, node)], unit="node", disable=None, leave=False):
        original = model.original(node.name)
        assert node.weights and original
        first = first_of_kind.setdefault(f"{node.weights} {original.attribute}", node)
        if verify or first is node:
            Probe(model, original, node.weights, options).fill(node, device, token_counts, verify)
        else:
            node.kernels = first.kernels
