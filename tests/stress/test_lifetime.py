"""Loading and unloading in a loop, and processes that end at a bad moment."""

import ctypes
import gc
import os

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.nodes.layers import Dense, Experts

from ..memory import LIBC, MIB, mock_capacity, resident_bytes, small_session
from ..ops.checks import ORT_ERRORS, model_of, run
from ..targets import Target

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


def growth(cycle, cycles):
    """Of each holding, in four stretches of so many cycles."""
    marks = []
    for _ in range(5):
        for _ in range(cycles):
            cycle()
        marks.append(holdings())
    return {name: np.diff([mark[name] for mark in marks]) for name in marks[0]}


def assert_no_growth(cycle, cycles, host_cycle=None):
    """Caches fill in the first stretches, and a leak grows in every one: the calmest is judged.

    The heap may grow by half of its smallest block per cycle, beyond what `host_cycle` leaks, which wanders by 0.1%.
    """
    allowed = {"threads": 0, "descriptors": 0, "heap": 16 * cycles, "resident": MIB // 4}
    for name, steps in (growth(host_cycle, cycles) if host_cycle else {}).items():
        allowed[name] += int(1.002 * max(0, *steps))
    for name, steps in growth(cycle, cycles).items():
        assert min(steps) <= allowed[name], f"{name} grows by {steps} in {cycles} cycles, above {allowed[name]}"


def host_cycle_of(target, run_sessions, idle_sessions=0):
    """As many sessions without Nibble, if ORT's CUDA provider is the host: it leaks in each, and in its first run."""
    if target != Target("cuda", "custom_op"):
        return None
    host, layer, rng = Target("cuda", "ort"), Dense(n=1024, k=2048), np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 1)
    model = model_of(node, feeds)

    def cycle():
        for _ in range(run_sessions):
            run(host, host.session(model), node, feeds)
        for _ in range(idle_sessions):
            host.session(model)

    return cycle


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
        assert_no_growth(cycle_of(target), 10, host_cycle_of(target, run_sessions=2, idle_sessions=1))


@EXACT_HEAP
@WITHOUT_SYCL
def test_the_library_comes_and_goes(target):
    def cycle():
        small_session(target, Experts(hidden=32, inter=32))
        ort.unregister_execution_provider_library("nibble")
        left = {device.ep_name for device in ort.get_ep_devices()} & set(nibble.get_ep_names())
        assert not left, f"still offered: {left}"

    with mock_capacity(32 * MIB):
        assert_no_growth(cycle, 10, host_cycle_of(target, run_sessions=1))


KEPT = []


@pytest.mark.alone
@pytest.mark.parametrize("state", ["idle", "leaked"])
def test_exit_with_a_session_alive(target, state):
    """The worker then ends, and its exit code is checked. The interpreter closes a session unless it has leaked."""
    KEPT.append(small_session(target, Experts()))
    if state == "leaked":
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(KEPT[0]))
