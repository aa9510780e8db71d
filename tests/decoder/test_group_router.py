"""`MoEGroupRouter` against its definition, which ONNX Runtime's own kernel must meet too."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from ..ops.checks import ORT_ERRORS
from .net import Net, check, each_float, on_providers, open_net

GROUPED = {"top_k": 8, "n_group": 8, "topk_group": 4}


class Routed(Net):
    """The one node."""

    def __init__(self, logits, biases, dtype=np.float32, **attributes):
        super().__init__(np.dtype(dtype))
        inputs = self.given(logits.astype(dtype)), self.constant(biases, np.float32)
        self.returning(self.op("MoEGroupRouter", *inputs, **attributes))

    def judge(self, target, feeds, found):
        """An absolute error in a logarithm is a relative one in the weight."""
        [(name, (dtype, expected))] = self.expected(feeds).items()
        np.testing.assert_allclose(found[name].astype(np.float64), expected, float(ml_dtypes.finfo(dtype).eps), 1e-6)


def drawn(shape, dtype=np.float32, **attributes):
    rng = np.random.default_rng(1)
    return Routed(2 * rng.standard_normal(shape), rng.standard_normal(shape[-1]) / 3, dtype, **attributes)


CASES = [
    ((2, 3, 64), {"top_k": 4}),
    ((5, 256), GROUPED),
    ((3, 600), {"top_k": 70, "n_group": 5, "topk_group": 2, "group_topk": 3, "router_sentinel": -50.0}),
    ((4, 6), {"top_k": 2, "n_group": 6, "topk_group": 2}),
    ((0, 8), {"top_k": 8}),
]


@on_providers
@each_float
@pytest.mark.parametrize(("shape", "attributes"), CASES, ids=str)
def test_the_best_experts_of_the_best_groups_are_chosen(target, shape, attributes, dtype):
    check(target, drawn(shape, dtype, **attributes))


@pytest.mark.targets("cpu-ort")
@pytest.mark.parametrize(("shape", "attributes"), CASES, ids=str)
def test_onnx_runtime_means_the_same(target, shape, attributes):
    check(target, drawn(shape, **attributes), skews=(0,))


@on_providers
def test_ties_go_to_the_lower_index_and_a_nan_spoils_only_its_row(target):
    logits = np.zeros((5, 64))
    logits[1, 40:] = 1
    logits[2, 63] = np.nan
    logits[3] = -np.inf
    logits[4, 5::8] = np.inf
    check(target, Routed(logits, np.zeros(64), **GROUPED))


@on_providers
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [({"n_group": 5}, "n_group"), ({"topk_group": 9}, "topk_group"), ({"top_k": 33}, "top_k")],
    ids=str,
)
def test_attributes_that_do_not_fit_the_experts_are_named(target, attributes, cause):
    net = drawn((2, 64), **GROUPED)
    for attribute in net.proto.node[0].attribute:
        attribute.i = attributes.get(attribute.name, attribute.i)
    with pytest.raises(ORT_ERRORS, match=cause):
        open_net(target, net).run(None, net.feeds)


@on_providers
def test_the_form_with_full_scores_is_left_to_onnx_runtime(target):
    if next(schema for schema in get_all_operator_schema() if schema.name == "MoEGroupRouter").max_output == 1:
        pytest.skip("this build of ONNX Runtime lacks that form")
    net = drawn((2, 8), top_k=2)
    [node] = net.proto.node
    node.output[:] = ["", node.output[0], "weights"]
    open_net(target, net, elsewhere=["MoEGroupRouter"])
