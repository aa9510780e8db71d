"""A report for people: nodes that are alike share an entry."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .forecast import Forecast
from .loading import Facts, NodeReport
from .model import PRODUCTS
from .report import DeviceReport, Report

_NO_REASON = "ONNX Runtime gave it to another provider"


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def _describe(facts: Facts) -> str:
    if "n" in facts:
        parts = [f"{facts['k']} to {facts['n']}"]
    else:
        parts = [f"top {facts['top_k']} of {facts['experts']} experts, {facts['hidden']} to {facts['inter']} and back"]
    parts.append(facts["type"])
    if "bits" in facts:
        scales = f"in blocks of {facts['block']}" if 0 < facts["block"] <= facts.get("k", math.inf) else "per channel"
        codes = facts.get("format", f"int{facts['bits']}")
        parts += [f"{codes} {scales}", f"{facts['layout']} layout"]
    zeros = "float zero points" if facts.get("float_zero_points") else "zero points"
    flags = {"zero_points": zeros, "g_idx": "g_idx", "bias": "bias", "int8_activations": "int8 activations allowed"}
    return ", ".join(parts + [text for key, text in flags.items() if facts.get(key)])


def _headline(node: NodeReport) -> str:
    if not node.taken:
        return f"{node.op}, declined: {node.reason or _NO_REASON}"
    return f"{node.op}: {_describe(node.weights) if node.weights else 'its weights are not constant'}"


def _kernels(node: NodeReport) -> str:
    each = (f"{' + '.join(names)} at {tokens} token{'s' * (tokens > 1)}" for tokens, names in node.kernels.items())
    return ", ".join(each) or "unknown: the node could not be run alone"


def _verdict(nodes: list[NodeReport]) -> str:
    checked = [(node.error, node.tolerance) for node in nodes if node.error is not None and not node.failure]
    if not checked:
        return f"0 of {len(nodes)}"
    error, tolerance = max(checked)
    return f"{len(checked)} of {len(nodes)}, worst error {error:.1e} (tolerance {tolerance:.0e})"


def _device_lines(device: DeviceReport, verified: bool) -> Iterator[str]:
    yield f"\n{device.device}: {device.name}"
    if device.failure:
        yield "  The model does not load."
    else:
        taken, ours, others = sum(node.taken for node in device.nodes), device.plugin_bytes, device.other_bytes
        has_products = any(node.op in PRODUCTS for node in device.nodes)
        kinds = "QMoE, MoE, MatMulNBits and dequantized MatMul" if has_products else "QMoE, MoE and MatMulNBits"
        yield f"  Nibble takes {taken} of {len(device.nodes)} {kinds} nodes."
        if count := sum(kind.count for kind in device.other_nodes):
            yield f"  Of {count} other nodes, it takes {sum(kind.count for kind in device.other_nodes if kind.taken)}."
        yield f"  Memory for weights: {_size(ours)} in Nibble, {_size(others)} on the host for other nodes."
    groups: dict[tuple[str, str], list[NodeReport]] = {}
    for node in device.nodes:
        groups.setdefault((_headline(node), _kernels(node)), []).append(node)
    for (headline, kernels), nodes in groups.items():
        yield f"\n  {len(nodes)} x {headline}"
        yield f"    nodes: {nodes[0].name}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}"
        if nodes[0].taken:
            yield f"    kernels: {kernels}"
            yield from [f"    verified: {_verdict(nodes)}"] * verified
            yield from (f"    FAILED {node.name}: {node.failure}" for node in nodes if node.failure)
    for kind in device.other_nodes:
        # A device that runs no other operators would list them all.
        if kind.reason or (not kind.taken and any(other.taken for other in device.other_nodes)):
            yield f"\n  {kind.count} x {kind.op}, declined: {kind.reason or _NO_REASON}"


def _placement_lines(plan: Forecast) -> Iterator[str]:
    yield f"\nPlacement on {plan.device or 'an NVIDIA GPU'}, with {_gigabytes(plan.gpu_bytes)} to use:"
    if plan.needed_bytes > plan.gpu_bytes:
        yield f"  The model is refused: it needs {_gigabytes(plan.needed_bytes)} there."
        return
    rows = [
        ("GPU", "the driver and CUDA graphs", plan.overhead_bytes),
        ("GPU", "attention and dense layers", plan.dense_bytes),
        ("GPU", f"{plan.experts - plan.host_experts} of {plan.experts} experts", plan.gpu_expert_bytes),
        ("GPU", "slots for streamed experts", plan.staging_bytes * bool(plan.host_experts)),
        ("GPU", "caches and working memory", plan.reserve_bytes),
        ("host", f"{plan.host_experts} of {plan.experts} experts", plan.host_expert_bytes),
        ("host", "the embedding", plan.host_table_bytes),
    ]
    yield from (f"  {place:<4} {_gigabytes(size):>9}  {what}" for place, what, size in rows if size)
    if plan.uses_host:
        yield f"  The host needs {_gigabytes(plan.host_needed_bytes)}, and has {_gigabytes(plan.host_free_bytes)} free."
    else:
        yield "  All of the model fits on the GPU."
    if plan.cache_tokens:
        step = f"a step has up to {plan.batch_tokens} tokens of {plan.max_batch} request{'s' * (plan.max_batch != 1)}"
        yield f"  The caches hold {plan.cache_tokens} tokens, and {step}."
    if plan.refusal:
        yield "  The model is refused."


def _gigabytes(count: int) -> str:
    """In powers of ten, as a cap is usually given."""
    return f"{count / 1e9:.2f} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"


def render(report: Report) -> str:
    lines = [f"Model: {report.model}", f"Weights in the file: {_size(report.weight_bytes)}"]
    if report.cache_bytes_per_token is not None:
        lines.append(f"KV cache: {_size(report.cache_bytes_per_token)} per token")
    if report.placement:
        lines += _placement_lines(report.placement)
        if not (report.devices or report.placement.refusal):
            lines.append("\nThe model was not loaded. With --verify it is, and its nodes are listed and checked.")
    return "\n".join(lines + [line for device in report.devices for line in _device_lines(device, report.verified)])
