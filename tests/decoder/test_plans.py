"""Which plans a region keeps, and the memory that they share."""

import re
from functools import partial

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.engine.memory import Buffer, free_bytes, run_options
from onnxruntime_ep_nibble.nodes.layers import F16
from tests.engine.test_memory import mock_count
from tests.engine.test_sampler import place_of

from .net import Net, on_providers, open_net

WIDTH = 64


class Steps:
    """Runs any number of rows at the same addresses, as the engine does. Their working memory is `inner` wide."""

    def __init__(self, target, most_rows, inner=WIDTH):
        net, self.place = Net(F16), place_of(target)
        rows = net.op("Gather", net.weight(11, WIDTH), net.given(np.zeros((1, 3), np.int32)))
        net.returning(net.dense(net.op("Sigmoid", net.dense(rows, inner, WIDTH)), WIDTH, inner))
        self._session = open_net(target, net, log_level=VERBOSE, integers="device")
        self._binding, self._options, self._names = (
            self._session.io_binding(),
            run_options(False),
            (*net.feeds, *net.outputs),
        )
        self._options.log_severity_level = VERBOSE
        self._buffers = (
            Buffer.holding(self.place, np.zeros(most_rows, np.int32)),
            Buffer(self.place, net.dtype, [most_rows, WIDTH]),
        )

    def run(self, keys, as_offsets=False):
        """Each key is a number of rows or, which is quicker, the place of a single row's output.

        Gives for each whether its plan was new or kept, and how it was launched.
        """
        with captured_log() as log:
            for key in keys:
                rows, offset = (1, int(key)) if as_offsets else (key, 0)
                self._binding.bind_input(self._names[0], *self._buffers[0].tensor(shape=[1, rows]))
                output = self._buffers[1].tensor(shape=[1, rows, WIDTH], offset=offset * WIDTH * F16.itemsize)
                self._binding.bind_output(self._names[1], *output)
                self._session.run_with_iobinding(self._binding, self._options)
        return re.findall(r"plan=(\w+) launches=\d+ (\w+)", log.text)


@on_providers
def test_new_shapes_do_not_push_out_those_that_recur(target):
    steps, recurring = Steps(target, 200), range(1, 121)
    steps.run(np.repeat(recurring, 2), as_offsets=True)
    assert set(steps.run(range(2, 80))) == {("new", "direct")}
    assert set(steps.run(recurring, as_offsets=True)) == {("kept", "replayed" if target.on_gpu else "direct")}


@pytest.mark.targets("cpu-ep")
def test_a_plan_that_has_often_run_outlasts_rarer_ones_but_not_for_ever(target):
    run = partial(Steps(target, 1800).run, as_offsets=True)
    run([1, 2] * 5)
    run(np.repeat(range(3, 600), 2))
    assert [plan for plan, _ in run([1, 3])] == ["kept", "new"]
    run(np.repeat(range(600, 1800), 2))
    assert [plan for plan, _ in run([2, 1799])] == ["new", "kept"]


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_up_to_1024_rows_replay(target):
    assert [how for _, how in Steps(target, 1025).run([1024, 1025] * 3)[-2:]] == ["replayed", "direct"]


@pytest.mark.targets("mock-ep")
@pytest.mark.alone
def test_large_and_small_steps_share_one_workspace_and_never_wait(target):
    steps = Steps(target, 4096, inner=1280)
    steps.run([4096, 8, 8, 1, 1])
    free, slow_calls = free_bytes(steps.place), mock_count("slow_calls")
    assert steps.run([4096, 1, 3000, 8, 700, 1])[1::2] == [("kept", "replayed")] * 3
    assert (free_bytes(steps.place), mock_count("slow_calls")) == (free, slow_calls)
