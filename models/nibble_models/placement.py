"""Says where a session's nodes run, from ONNX Runtime's own record."""

from collections import Counter

from onnxruntime import InferenceSession

from onnxruntime_ep_nibble import get_ep_names

_OPERATORS = ("QMoE", "MoE", "MatMulNBits")


def describe_nodes(session: InferenceSession) -> str:
    """For example "24 of 24 QMoE, 49 of 49 MatMulNBits"."""
    everywhere: Counter[str] = Counter()
    ours: Counter[str] = Counter()
    for subgraph in session.get_provider_graph_assignment_info():
        operators = [node.op_type for node in subgraph.get_nodes()]
        everywhere.update(operators)
        if subgraph.ep_name in get_ep_names():
            ours.update(operators)
    return ", ".join(f"{ours[op]} of {everywhere[op]} {op}" for op in _OPERATORS if everywhere[op])
