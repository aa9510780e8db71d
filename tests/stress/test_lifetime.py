"""Loading and unloading in a loop, and processes that end at a bad moment."""

import ctypes
import gc
import os

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.harness.layers import Dense, Experts

from ..memory import LIBC, MIB, mock_capacity, resident_bytes, small_session
from ..ops.checks import ORT_ERRORS, model_of, run

# Freed blocks in the C allocator's per-thread caches count as in use, and would look like a slow leak.
EXACT_HEAP = pytest.mark.alone(GLIBC_TUNABLES="glibc.malloc.tcache_count=0")
# Its runtime's own heap wanders by more than these tests allow.
WITHOUT_SYCL = pytest.mark.targets("cpu-ep", "cpu-custom_op", "cuda-ep", "cuda-custom_op", "mock-ep")


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]  # fmt: skip


def holdings():
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    heap = LIBC.mallinfo2()
    counts = {"threads": "/proc/self/task", "descriptors": "/proc/self/fd"}
    sizes = {"heap": heap.in_use + heap.mapped, "resident": resident_bytes()}
    return {name: len(os.listdir(folder)) for name, folder in counts.items()} | sizes


def assert_no_growth(cycle, cycles):
    """Caches fill in the first stretches, and a leak grows in every one: the calmest is judged.

    The heap may grow by half of its smallest block per cycle.
    """
    marks = []
    for _ in range(5):
        for _ in range(cycles):
            cycle()
        marks.append(holdings())
    allowed = {"threads": 0, "descriptors": 0, "heap": 16 * cycles, "resident": MIB // 4}
    for name, most in allowed.items():
        values = [mark[name] for mark in marks]
        assert min(np.diff(values)) <= most, f"{name}, every {cycles} cycles: {values}"


def cycle_of(target):
    """Opens, runs and closes sessions: one large enough to repack on several threads, and one that fails to load."""
    rng, jobs = np.random.default_rng(0), []
    for layer in (Dense(n=1100, k=2048), Experts(hidden=64, inter=32), Experts(hidden=64, inter=32, top_k=7)):
        node, feeds = layer.node(rng), layer.feeds(rng, 1)
        jobs.append((model_of(node, feeds), node, feeds))
    *good, (bad, _, _) = jobs

    def cycle():
        for model, node, feeds in good:
            session = target.session(model, config={"session.intra_op.allow_spinning": "0"})
            if target.backend in ("cpu", "cuda") or node.op == "QMoE":
                run(target, session, node, feeds)
        with pytest.raises(ORT_ERRORS):
            target.session(bad, log_level=4)

    return cycle


@EXACT_HEAP
@WITHOUT_SYCL
def test_sessions_come_and_go(target):
    with mock_capacity(32 * MIB):
        assert_no_growth(cycle_of(target), 10)


@EXACT_HEAP
@WITHOUT_SYCL
def test_the_library_comes_and_goes(target):
    def cycle():
        small_session(target, Experts(hidden=32, inter=32))
        ort.unregister_execution_provider_library("nibble")
        left = {device.ep_name for device in ort.get_ep_devices()} & set(nibble.get_ep_names())
        assert not left, f"still offered: {left}"

    with mock_capacity(32 * MIB):
        assert_no_growth(cycle, 10)


KEPT = []


@pytest.mark.alone
@pytest.mark.parametrize("state", ["idle", "leaked"])
def test_exit_with_a_session_alive(target, state):
    """The worker then ends, and its exit code is checked. The interpreter closes a session unless it has leaked."""
    KEPT.append(small_session(target, Experts()))
    if state == "leaked":
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(KEPT[0]))
