"""A device whose memory runs out."""

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import Dense, Experts

from ..memory import OUT_OF_MEMORY, large_model, nearly_full, small_session
from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_matches, assert_names


@pytest.mark.alone
@pytest.mark.targets("cuda-ep", "mock-ep")
def test_out_of_memory_is_an_error_and_sessions_go_on(target, tmp_path):
    model, _ = large_model(tmp_path)
    # At 8192 rows, the first needs 256 MiB of scratch and the second as much for its output.
    layers = [Experts(hidden=32, inter=4096, experts=4, top_k=4), Dense(n=16384, k=16, block=16)]
    opened = [small_session(target, layer) for layer in layers]
    with nearly_full(target):
        with pytest.raises(ORT_ERRORS, match=OUT_OF_MEMORY):
            target.session(model, {"host_experts": "0"})
        for layer, (session, node, feeds) in zip(layers, opened, strict=True):
            large = layer.feeds(np.random.default_rng(1), 8192)
            with pytest.raises(ORT_ERRORS) as error:
                session.run(None, {f"x{index}": values for index, values in enumerate(large.values())})
            assert_names(error.value, OUT_OF_MEMORY, NODE_NAME)
            assert_matches(target, session, node, feeds)
    target.session(model)
