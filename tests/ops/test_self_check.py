"""The check before a CUDA device's first FP4 node."""

import pytest

from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, MXFP4, NVFP4, Experts

from ..memory import small_session
from .checks import ORT_ERRORS, assert_names

KERNEL = "hopper_160x256_k1_f16_fp4"  # which no small node uses


@pytest.mark.targets("mock-ep")
@pytest.mark.alone(NIBBLE_MOCK_FAULTY_KERNEL=KERNEL)
def test_a_faulty_kernel_bars_the_nodes_that_could_use_it(target):
    for layer in (Experts(dtype=F16, **MXFP4), Experts(dtype=F32, **NVFP4)):
        with pytest.raises(ORT_ERRORS) as error:
            small_session(target, layer)
        assert_names(error.value, "QMoE node", "self-check", "FP4", KERNEL, "differs from the CPU")
    for layer in (Experts(dtype=BF16, **MXFP4), Experts(dtype=F16)):
        small_session(target, layer)
