"""A GPU that fails the decoder's self-check keeps the quantized operators."""

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import captured_log
from onnxruntime_ep_nibble.nodes.layers import F32, Dense

from ..ops import checks
from .attention_node import Case, judge, model_of


@pytest.mark.targets("mock-ep")
@pytest.mark.alone(NIBBLE_MOCK_FAULTY_TENSOR_CORES="1")
def test_a_faulty_gpu_leaves_attention_to_the_cpu_provider(target):
    case = Case()
    inputs = case.inputs(F32)
    for _ in range(2):  # the second time from the kept verdict
        with captured_log() as log:
            session = target.session(model_of(case.attributes, inputs), fallback=True)
        checks.assert_names(log.text, "takes only the quantized operators.*self-check failed.*attention.*differs from")
        judge(target, case.attributes, inputs, session.run(None, inputs))

    layer, rng = Dense(), np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 3)
    checks.assert_matches(target, target.session(checks.model_of(node, feeds)), node, feeds)
