"""A run that repeats becomes a CUDA graph, which must follow its inputs."""

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log

from ..ops.checks import ORT_ERRORS
from .net import Bound, Net, each_float, launches, open_net, verbose
from .test_regions import WIDTH, block

on_cuda = pytest.mark.targets("cuda-ep", "mock-ep")


def new_feeds(net, rows=3):
    return {"x0": net.rng.integers(11, size=(1, rows)), "x1": net.normal(1, rows, WIDTH)}


def step(bound, feeds):
    """Checks a run on new values, and says how it was launched."""
    bound.write(feeds)
    with captured_log() as log:
        bound.check(verbose())
    ((_, how),) = launches(log.text)
    return how


@on_cuda
@each_float
def test_a_replay_follows_new_values_and_indices(target, dtype):
    net = block(Net(dtype))
    bound = Bound(target, open_net(target, net, log_level=VERBOSE), net)
    ways = [step(bound, new_feeds(net)) for _ in range(8)]
    assert ways[0] == "direct" and ways.count("recorded") == 1 and ways[-4:] == ["replayed"] * 4, ways


@on_cuda
def test_the_option_turns_it_off_and_changes_no_bit(target):
    net = block(Net())
    on, off = (Bound(target, open_net(target, net, log_level=VERBOSE, replay=flag), net) for flag in (1, 0))
    for _ in range(6):
        feeds = new_feeds(net)
        ways = step(on, feeds), step(off, feeds)
        np.testing.assert_equal(on.run(), off.run())
        assert ways[1] == "direct", ways
    assert ways[0] == "replayed", ways


@on_cuda
def test_buffers_and_sizes_that_take_turns_each_replay(target):
    net = block(Net())
    session = open_net(target, net, log_level=VERBOSE)
    bounds = [(Bound(target, session, net, new_feeds(net, rows)), rows) for rows in (1, 1, 4)]
    for _ in range(6):
        ways = [step(bound, new_feeds(net, rows)) for bound, rows in bounds]
    assert ways == ["replayed"] * 3, ways


@on_cuda
def test_a_replay_survives_other_runs(target):
    """A larger run moves the scratch memory, a failed one stops midway, and many others crowd the recordings."""
    net = block(Net())
    session = open_net(target, net, log_level=VERBOSE)
    bound = Bound(target, session, net)

    def settle():
        ways = [step(bound, new_feeds(net)) for _ in range(5)]
        assert ways[-1] == "replayed", ways

    settle()
    Bound(target, session, net, new_feeds(net, 300)).check()
    settle()
    bound.write(new_feeds(net) | {"x0": np.array([[1, 11, 2]])})
    with pytest.raises(ORT_ERRORS, match="Gather"):
        bound.run()
    settle()
    with captured_log():
        for other in [Bound(target, session, net, new_feeds(net, 1)) for _ in range(40)]:
            other.run(), other.run(), other.check()
    settle()
