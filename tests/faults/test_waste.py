"""Faults that cost time. Each is tested by its cause, and none by the clock on the wall."""

import contextlib
import os
import time
from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import F32, Experts

from ..memory import MIB, NO_HEAP_SLACK, host_leaving
from ..ops.cases import Case
from ..ops.checks import assert_matches, model_of, run
from .families import DENSE, EXPERTS, ROWS, check_every_family


@pytest.mark.alone(CUDA_DISABLE_PTX_JIT="1")
@pytest.mark.targets("cuda-ep")
def test_first_run_waits_for_the_driver_s_compiler(target):
    """With that compiler off, only a build that holds machine code for this GPU runs."""
    for layer in (DENSE, EXPERTS, replace(EXPERTS, bits=None)):
        check_every_family(target, Case(layer, ROWS))


@pytest.mark.parametrize("prepacking_off", "01")
def test_first_run_converts_the_weights(target, prepacking_off, tmp_path):
    """They are converted once, at load: after it, no run at any size may need their file."""
    rng, layer = np.random.default_rng(0), replace(EXPERTS, hidden=256, inter=128)
    node = layer.node(rng)
    model = model_of(node, layer.feeds(rng, 1), folder=tmp_path)
    with captured_log() as log:
        session = target.session(model, config={"session.disable_prepacking": prepacking_off}, log_level=VERBOSE)
        with (tmp_path / "weights.data").open("r+b") as file:
            file.write(bytes(os.fstat(file.fileno()).st_size))
        for rows in ROWS[:3]:
            assert_matches(target, session, node, layer.feeds(rng, rows))
        del session
    assert log.text.count(": loaded ") == 1, log.text


def thread_seconds():
    """Each thread's own processor time, from the clock that Linux derives from its id."""
    seconds = {}
    for tid in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # A thread of the session before may be listed, and then end.
            seconds[tid] = time.clock_gettime(~int(tid) << 3 | 6)
    return seconds


def busiest_thread_share(work):
    before = thread_seconds()
    work()
    spent = [seconds - before.get(tid, 0) for tid, seconds in thread_seconds().items()]
    return max(spent) / sum(spent)


ONE_EXPERT_PER_TOKEN = Experts(hidden=4096, inter=2048, experts=2, top_k=1, dtype=F32)


def is_often_shared(session, feeds, rounds):
    """Whether, in one round of 40 runs, a quarter have no thread that does as much as FC1, which is two thirds.

    Waiting threads sleep, so they count for nothing. A busy machine can keep them from waking for a round.
    """
    named = dict(zip(("x0", "x1"), feeds.values(), strict=True))
    shared = (
        sum(busiest_thread_share(lambda: session.run(None, named)) < 0.6 for _ in range(40)) for _ in range(rounds)
    )
    return any(count >= 10 for count in shared)


@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
def test_decode_leaves_cores_idle(target):
    """One token meets one expert, so threads have to share its matrices."""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this process has one core")
    rng = np.random.default_rng(0)
    node, feeds = ONE_EXPERT_PER_TOKEN.node(rng), ONE_EXPERT_PER_TOKEN.feeds(rng, 1)
    model, config = model_of(node, feeds), {"session.intra_op.allow_spinning": "0"}
    assert not is_often_shared(target.session(model, config=config, threads=1), feeds, 1), "one thread passes too"
    for variant in target.variants():
        for level in "04":
            session = target.session(model, {"variant": variant, "accuracy_level": level}, config=config, threads=4)
            assert is_often_shared(session, feeds, 100), f"{variant} at level {level}: one thread does most of it"


@pytest.mark.alone(**NO_HEAP_SLACK)
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
def test_decode_expands_the_weights(target):
    """The expert would take 96 MiB as floats, and takes 12 as it is."""
    rng = np.random.default_rng(0)
    node, feeds = ONE_EXPERT_PER_TOKEN.node(rng), ONE_EXPERT_PER_TOKEN.feeds(rng, 1)
    model = model_of(node, feeds)
    for variant in target.variants():
        session = target.session(model, {"variant": variant})
        with host_leaving(4 * MIB):
            found = run(target, session, node, feeds)
        assert np.isfinite(found).all(), f"{variant}: the output was not written"
