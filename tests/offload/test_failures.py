"""Whatever stops a step that has experts on the host, nothing hangs and nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from nibble_models.errors import ModelError
from onnxruntime_ep_nibble.nodes.layers import Experts
from tests.engine.asking import EXACT, TOKENS, load
from tests.memory import (
    MIB,
    NO_HEAP_SLACK,
    OUT_OF_MEMORY,
    held_bytes,
    host_leaving,
    mock_capacity,
    nearly_full,
    resident_bytes,
)
from tests.ops.checks import ORT_ERRORS, assert_matches, model_of, run

pytestmark = pytest.mark.targets("cuda-ep", "mock-ep")

OFFLOADED = {"host_experts": "0.75", "stream_tokens": "16"}
PATIENCE = 120


def own_threads():
    """The folders in /proc of the threads that compute experts."""
    return [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text().startswith("nibble")]


def test_a_cancelled_stream_and_an_interrupt_leave_the_model_usable(target, exported):
    model = load(exported, target, prefix_cache=False, **OFFLOADED)
    expected = model.generate([TOKENS[:20]], **EXACT)
    stream = model.stream(TOKENS[:5], ignore_eos=True)
    next(stream), next(stream), stream.close()
    runner, run_step = model._engine._runner, model._engine._runner.run

    def interrupted():
        run_step()
        raise KeyboardInterrupt

    for prompt in (TOKENS[:3], TOKENS[:30]):
        with mock.patch.object(runner, "run", interrupted), pytest.raises(KeyboardInterrupt):
            model.generate([prompt], **EXACT)
    assert model.generate([TOKENS[:20]], **EXACT) == expected


@pytest.mark.alone(**NO_HEAP_SLACK)
def test_an_error_on_a_host_thread_fails_that_run_alone(target):
    """The host's scratch for this run, 20 MiB, does not fit."""
    rng, layer = np.random.default_rng(0), Experts(hidden=32, inter=16384, experts=2)
    node, small, large = layer.node(rng), layer.feeds(rng, 2), layer.feeds(rng, 200)
    session = target.session(model_of(node, small), {"host_experts": "1", "stream_tokens": "999"}, log_level=4)
    assert_matches(target, session, node, small)
    expected, feeds = run(target, session, node, large), dict(zip(("x0", "x1"), large.values(), strict=True))
    for attempt in (lambda: run(target, session, node, large), lambda: session.run(None, feeds)):
        with host_leaving(2 * MIB), pytest.raises(ORT_ERRORS, match="computing experts on the host: cannot allocate"):
            attempt()
    assert run(target, session, node, large).tobytes() == expected.tobytes()


@pytest.mark.targets("mock-ep")
@pytest.mark.alone
def test_a_gpu_that_fills_up_is_an_error_and_the_model_goes_on(target, exported):
    model = load(exported, target, prefix_cache=False, **OFFLOADED)
    expected = model.generate([TOKENS[:2]], **EXACT)
    with mock_capacity(held_bytes(target)), pytest.raises(ModelError, match="out of memory"):
        model.generate([TOKENS[:100]], **EXACT)
    assert model.generate([TOKENS[:2]], **EXACT) == expected


@pytest.mark.alone
def test_a_streamed_run_fails_while_the_gpu_is_full_and_works_afterwards(target):
    """The large run needs 256 MiB of scratch."""
    rng, layer = np.random.default_rng(0), Experts(hidden=32, inter=4096, experts=4, top_k=4)
    node, small, large = layer.node(rng), layer.feeds(rng, 2), layer.feeds(rng, 8192)
    session = target.session(model_of(node, small), OFFLOADED, log_level=4)
    assert_matches(target, session, node, small)
    with nearly_full(target):
        with pytest.raises(ORT_ERRORS, match=OUT_OF_MEMORY):
            run(target, session, node, large)
        assert_matches(target, session, node, small)
    assert_matches(target, session, node, layer.feeds(rng, 20))


@pytest.mark.targets("mock-ep")
def test_a_caller_sleeps_while_the_host_computes(target, exported):
    rng, layer = np.random.default_rng(0), Experts(hidden=64, inter=32, experts=8)
    node, feeds = layer.node(rng), layer.feeds(rng, 2)
    session = target.session(model_of(node, feeds), OFFLOADED)
    with load(exported, target, **OFFLOADED) as model:
        expected = model.generate([TOKENS[:3]], **EXACT)[0].token_ids
        with mock.patch.dict(os.environ, NIBBLE_MOCK_FORBID_SPINNING="1"):
            assert model.generate([TOKENS[:3]], **EXACT)[0].token_ids == expected
            assert_matches(target, session, node, feeds)


@pytest.mark.alone
def test_idle_threads_sleep_and_closing_in_mid_step_frees_everything(target, exported):
    load(exported, target).close()
    gc.disable()
    before = held_bytes(target)
    with load(exported, target, host_threads=3, **OFFLOADED) as model:
        model.generate([TOKENS[:20]], **EXACT)
        held_bytes(target), model._engine._runner.logits.read(1)  # The step that was queued ahead has now run.
        threads, switches = own_threads(), None
        assert len(threads) == 3, threads
        for _ in range(10 * PATIENCE):
            switches, earlier = [(task / "schedstat").read_text() for task in threads], switches
            if switches == earlier:
                break
            time.sleep(0.1)
        assert switches == earlier, "the threads never stop running"
        unfinished = model.stream([1], ignore_eos=True)
        next(unfinished)
    assert not own_threads(), own_threads()
    if target.backend == "mock":
        assert held_bytes(target) == before, (before, held_bytes(target))


@pytest.mark.alone
def test_memory_is_flat(target):
    rng, layer = np.random.default_rng(0), Experts(hidden=64, inter=32, experts=8)
    node, marks = layer.node(rng), []
    session = target.session(model_of(node, layer.feeds(rng, 1)), OFFLOADED)
    for _ in range(5):
        for step in range(2000 if target.backend == "cuda" else 100):
            run(target, session, node, layer.feeds(rng, 1 if step % 20 else 20))
        marks.append((held_bytes(target), resident_bytes()))
    assert marks[-1][0] == marks[1][0] and marks[-1][1] - marks[1][1] <= MIB, marks


@pytest.mark.parametrize("how", ["leaked", "daemon", "stopped", "killed"])
def test_a_process_ends_in_mid_step(target, exported, how):
    command = [sys.executable, Path(__file__).with_name("ending.py"), exported, how]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            if how == "stopped":
                os.waitid(os.P_PID, process.pid, os.WSTOPPED)
                process.send_signal(signal.SIGCONT)
            code = process.wait(PATIENCE)
        finally:
            process.kill()
    assert code == (-signal.SIGKILL if how == "killed" else 0), code
