"""The limits that docs/operators.md states: a node at one runs, and a node past one is refused before any work."""

import re

import numpy as np
import onnx
import pytest

from onnxruntime_ep_nibble._log import captured_log
from onnxruntime_ep_nibble.nodes.layers import F32, Dense, Experts
from onnxruntime_ep_nibble.nodes.reference import Node

from ..faults.families import check_every_family
from ..memory import MIB, NO_HEAP_SLACK, host_leaving, small_session
from ..ops.cases import Case
from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_names, model_of
from ..product.command import ROOT

MOST_EXPERTS, MOST_CHOSEN, WIDEST = 4096, 64, 2**24


def test_the_most_experts_and_the_largest_k(target):
    layer = Experts(hidden=32, inter=16, block=16, experts=MOST_EXPERTS, top_k=MOST_CHOSEN, dtype=F32)
    check_every_family(target, Case(layer, (1, 3) if target.backend == "mock" else (1, 70)))


def test_the_docs_state_these_limits():
    section = (ROOT / "docs/operators.md").read_text().partition("\n## Limits\n")[2].partition("\n## ")[0]
    assert re.findall(r"\| ([\d,]+) ", section) == [f"{limit:,}" for limit in (MOST_EXPERTS, MOST_CHOSEN, WIDEST)]


AT_THE_WIDEST = {
    "N": Dense(n=WIDEST, k=16, block=16),
    "K": Dense(n=4, k=WIDEST, block=128),
    "block_size": Dense(n=4, k=100, block=WIDEST),
    "hidden": Experts(hidden=WIDEST, inter=4, experts=1, top_k=1, block=None, activation="identity"),
    # A row of fewer results can all but cancel, and then shows the rounding to int8 magnified.
    "inter": Experts(hidden=16, inter=WIDEST // 2, experts=1, top_k=1, block=None),
}


@pytest.mark.large
@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cuda-ep")
@pytest.mark.parametrize("size", AT_THE_WIDEST)
def test_the_widest_matrices(target, size):
    check_every_family(target, Case(AT_THE_WIDEST[size], (2,)))


def shaped(dtype, *shape):
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def dense(n=16, k=32, block=32):
    blocks = -(-k // block)
    inputs = {"A": shaped(F32, 1, k), "B": shaped(np.uint8, n, blocks, block // 2), "scales": shaped(F32, n, blocks)}
    return Node("MatMulNBits", inputs, {"N": n, "K": k, "bits": 4, "block_size": block})


def mixture(experts=2, top_k=1, hidden=32, inter=16):
    inputs = {"input": shaped(F32, 1, hidden), "router_probs": shaped(F32, 1, experts)}
    for name, (n, k) in {"fc1": (inter, hidden), "fc2": (hidden, inter)}.items():
        inputs[f"{name}_experts_weights"] = shaped(np.uint8, experts, n, k // 2)
        inputs[f"{name}_scales"] = shaped(F32, experts, n)
    return Node("QMoE", inputs, {"k": top_k, "weights_prepacked": 0})


PAST_A_LIMIT = {
    "experts": (lambda size: mixture(experts=size), MOST_EXPERTS),
    r"\bk": (lambda size: mixture(experts=size, top_k=size), MOST_CHOSEN),
    "hidden size": (lambda size: mixture(hidden=size), WIDEST),
    "FC1": (lambda size: mixture(inter=size), WIDEST),
    "N": (lambda size: dense(n=size), WIDEST),
    "K": (lambda size: dense(k=size), WIDEST),
    "block_size": (lambda size: dense(block=1 << (size - 1).bit_length()), WIDEST),
}


@pytest.mark.alone(**NO_HEAP_SLACK)
def test_past_a_limit_the_shapes_alone_are_refused(target):
    """The weights are declared and never given, and there is no memory for anything of their size."""
    small_session(target, Experts())
    for name, (make, limit) in PAST_A_LIMIT.items():
        for size in (limit + 2, 2**32, 2**40):
            node = make(size)
            model = onnx.load_from_string(model_of(Node(node.op, {}, node.attributes), node.inputs))
            for declared, like in zip(model.graph.input, node.inputs.values(), strict=True):
                for dimension, length in zip(declared.type.tensor_type.shape.dim, like.shape, strict=True):
                    dimension.dim_value = length
            with captured_log() as log, host_leaving(16 * MIB), pytest.raises(ORT_ERRORS) as error:
                target.session(model.SerializeToString(), threads=1)
            assert_names(f"{error.value}\n{log.text}", f"{NODE_NAME}.*{name} is \\d+, above the limit of {limit}")
