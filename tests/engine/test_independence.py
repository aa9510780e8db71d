"""A graph is packed only if it is proved to treat each token on its own."""

import numpy as np
import onnx.parser
import pytest

from onnxruntime_ep_nibble.engine.independence import TOKENS, UnpackableError, require_independence

CONSTANTS = {
    "one": [1], "last": [-1], "zero": [0], "halves": [2, 2], "rows": [-1, 4], "heads": [0, -1, 2], "back": [1, -1, 4],
    "columns": [4, -1], "flat": [1, 1, -1], "gain": np.ones(4, "f4"), "square": np.ones((4, 4), "f4"),
    "stack": np.ones((2, 1, 1), "f4"), "by_position": np.ones((3, 4), "f4"),
}  # fmt: skip


def prove(nodes):
    graph = onnx.parser.parse_graph(f"g (float[1, t, 4] x) => (float y) {{ {nodes.replace(';', chr(10))} }}")
    graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x), name) for name, x in CONSTANTS.items())
    require_independence(graph, {"x": [1, TOKENS, 4]}, lambda _: None, "y")


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Softmax(x); b = MatMul(a, square); y = Mul(b, gain)",
        "a = Reshape(x, heads); b = LpNormalization(a); y = Reshape(b, back)",
        "a = Transpose<perm = [0, 2, 1]>(x); b, c = Split<axis = 1>(a, halves); y = Transpose<perm = [0, 2, 1]>(b)",
        "a = Reshape(x, rows); b = ReduceSum(a, last); s = Shape(x); t = Slice(s, zero, last);"
        "u = Concat<axis = 0>(t, one); c = Reshape(b, u); y = Div(x, c)",
        'y = Einsum<equation = "btk,kn->btn">(x, square)',
    ],
)
def test_such_a_graph_passes(nodes):
    prove(nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax<axis = 1>(x)",
        "y = LayerNormalization<axis = 0>(x, gain)",
        "a = ReduceSum(x, one); y = Sub(x, a)",
        "a = ReduceMean(x); y = Sub(x, a)",
        "y = CumSum(x, one)",
        "y = Concat<axis = 1>(x, x)",
        "a = Gather<axis = 1>(x, zero); y = Add(x, a)",
        "y = Add(x, by_position)",
        "a = Transpose<perm = [0, 2, 1]>(x); y = MatMul(x, a)",
        "a = Transpose<perm = [0, 2, 1]>(x); b = Softmax(a); y = Transpose<perm = [0, 2, 1]>(b)",
        "a = Transpose<perm = [0, 2, 1]>(x); y = Reshape(a, back)",
        "a = Transpose<perm = [0, 2, 1]>(x); y = Mul(x, a)",
        "a = Reshape(x, columns); y = Transpose<perm = [1, 0]>(a)",
        "a = Reshape(x, flat); b = Softmax(a); y = Reshape(b, back)",
        "a = Mul(x, stack); y = Reshape(a, back)",
        "s = Shape(x); n = Gather(s, one); f = Cast<to = 1>(n); y = Div(x, f)",
        'a = Einsum<equation = "btk,kn->bn">(x, square); y = Add(x, a)',
        'y = Einsum<equation = "btk,bsk->btk">(x, x)',
        "y = other.Relu(x)",
        "y = Add(x, mask)",
    ],
)
def test_one_that_might_mix_tokens_does_not(nodes):
    with pytest.raises(UnpackableError, match="is not known to"):
        prove(nodes)
