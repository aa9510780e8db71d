"""Says where a session's nodes run, from ONNX Runtime's own record."""

from collections import Counter
from collections.abc import Mapping

from onnxruntime import InferenceSession

# Nibble takes a DequantizeLinear only with the products whose weights it makes.
_OPERATORS = ("QMoE", "MoE", "MatMulNBits", "DequantizeLinear")


def _is_ours(provider: str) -> bool:
    return provider.startswith("Nibble")


def describe_nodes(session: InferenceSession) -> str:
    """For example "24 of 24 QMoE, 49 of 49 MatMulNBits"."""
    everywhere: Counter[str] = Counter()
    ours: Counter[str] = Counter()
    for subgraph in session.get_provider_graph_assignment_info():
        operators = [node.op_type for node in subgraph.get_nodes()]
        everywhere.update(operators)
        if _is_ours(subgraph.ep_name):
            ours.update(operators)
    return ", ".join(f"{ours[op]} of {everywhere[op]} {op}" for op in _OPERATORS if everywhere[op])


def nodes_elsewhere(session: InferenceSession) -> Counter[str]:
    """How many nodes of each type run on providers other than Nibble's."""
    others = [part for part in session.get_provider_graph_assignment_info() if not _is_ours(part.ep_name)]
    return Counter(node.op_type for part in others for node in part.get_nodes())


def describe_counts(counts: Mapping[str, int]) -> str:
    """For example "24 Split, 2 Clip", or "none"."""
    return ", ".join(f"{count} {op}" for op, count in Counter(counts).most_common()) or "none"
