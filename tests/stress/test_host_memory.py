"""A process whose memory runs out: an error or the right answer, and everything works afterwards."""

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import FATAL
from onnxruntime_ep_nibble.nodes.layers import Dense, Experts

from ..memory import MIB, NO_HEAP_SLACK, host_leaving
from ..ops.checks import NODE_NAME, ORT_ERRORS, assert_matches, model_of

LAYERS = {"dense": Dense(n=2048, k=4096, zeros=True), "experts": Experts(hidden=1024, inter=512, experts=6)}


def squeeze(attempt, step):
    """Gives `attempt` ever more memory. Returns its first result, and the errors before it."""
    errors = []
    for spare in range(0, 256 * MIB, step):
        try:
            with host_leaving(spare):
                return attempt(), errors
        except (*ORT_ERRORS, MemoryError) as error:
            errors.append(str(error))
    raise AssertionError(f"it never succeeds: {errors[-1]}")


def assert_ours_are_clear(errors):
    ours = [error for error in errors if NODE_NAME in error and "bad_alloc" not in error]
    assert any("out of" in error or "cannot allocate" in error for error in ours), f"none is ours: {set(errors)}"
    assert not any("internal error" in error for error in errors), set(errors)


@pytest.mark.alone(**NO_HEAP_SLACK)
@pytest.mark.targets("cpu-ep", "cpu-custom_op", "mock-ep")
@pytest.mark.parametrize("kind", LAYERS)
def test_at_load(target, kind, tmp_path):
    rng = np.random.default_rng(0)
    node, feeds = LAYERS[kind].node(rng), LAYERS[kind].feeds(rng, 1)
    model = model_of(node, feeds, folder=tmp_path)
    target.session(model_of(Dense().node(rng), Dense().feeds(rng, 1)))
    session, errors = squeeze(lambda: target.session(model, threads=1, log_level=FATAL), MIB // 8)
    assert_ours_are_clear(errors)
    assert_matches(target, session, node, feeds)


@pytest.mark.alone(**NO_HEAP_SLACK)
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
@pytest.mark.parametrize("kind", LAYERS)
def test_in_a_run(target, kind):
    rng = np.random.default_rng(0)
    node, feeds = LAYERS[kind].node(rng), LAYERS[kind].feeds(rng, 300)
    session = target.session(model_of(node, feeds), config={"session.intra_op.allow_spinning": "0"}, log_level=FATAL)
    named = {f"x{index}": values for index, values in enumerate(feeds.values())}
    (squeezed,), errors = squeeze(lambda: session.run(None, named), MIB // 16)
    assert_ours_are_clear(errors)
    assert squeezed.tobytes() == session.run(None, named)[0].tobytes(), "a run that was short of memory is wrong"
    assert_matches(target, session, node, LAYERS[kind].feeds(rng, 2))
