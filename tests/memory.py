"""Measures and limits the memory of the host and of a device, and gives sessions something to fill it with."""

import contextlib
import ctypes
import os
import re
import resource
from pathlib import Path
from unittest import mock

import numpy as np

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.bench import driver
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import F16, Dense, Experts

from .ops.checks import assert_matches, model_of

MIB = 1 << 20
SMALL_BYTES = 16 << 10
# For a process that calls `host_leaving`: no other block then comes from memory that the C allocator has kept.
NO_HEAP_SLACK = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2 * SMALL_BYTES}:glibc.malloc.arena_max=1"}
OUT_OF_MEMORY = "out of (device )?memory"
LIBC = ctypes.CDLL(None, use_errno=True)


def host_bytes(field):
    """A size in this process's status, such as RssAnon."""
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def resident_bytes():
    """Without what the C allocator merely caches, and without mapped files."""
    LIBC.malloc_trim(0)
    return host_bytes("RssAnon")


@contextlib.contextmanager
def host_leaving(spare_bytes):
    """Allocations fail once the process has `spare_bytes` more of writable memory.

    Small ones go on to succeed, in holes that are left in the heap: neither ORT nor Python survives their failure.
    """
    blocks = [bytearray(SMALL_BYTES) for _ in range(256)]
    del blocks[::2]
    LIBC.malloc_trim(0)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (host_bytes("VmData") + int(spare_bytes), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


class Driver(driver.Driver):
    @contextlib.contextmanager
    def leaving(self, spare_bytes):
        pointer = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(self.free_bytes() - spare_bytes))
        try:
            yield
        finally:
            self.call("cuMemFree_v2", pointer)


def held_bytes(target):
    """The device's memory that is in use."""
    if target.backend == "cuda":
        return Driver().used_bytes()
    count = ctypes.CDLL(str(Path(nibble.get_library_path()).with_name("libnibble_cuda.so"))).nibble_mock_held_bytes
    count.restype = ctypes.c_int64
    return count()


def mock_capacity(size):
    return mock.patch.dict(os.environ, NIBBLE_MOCK_MEMORY_BYTES=str(int(size)))


def nearly_full(target):
    return Driver().leaving(96 * MIB) if target.backend == "cuda" else mock_capacity(96 * MIB)


def small_session(target, layer):
    """A session that has run once, with its node and those inputs."""
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 3)
    session = target.session(model_of(node, feeds))
    assert_matches(target, session, node, feeds)
    return session, node, feeds


def large_model(folder):
    """About 300 MiB of weights with the widths of gpt-oss and Granite, in several formats, and their size."""
    layers = [
        Experts(hidden=2880, inter=2880, experts=4, bias=True),
        Experts(hidden=1024, inter=512, experts=32, zeros=True, cuda_shape=True),
        Experts(hidden=1024, inter=512, experts=8, bits=None),
        Dense(n=1024, k=1024),
    ]
    rng, graph, size = np.random.default_rng(0), Graph(folder), 0
    for kind, layer in enumerate(layers):
        node, wires = layer.node(rng), {}
        for role, like in layer.feeds(rng, 1).items():
            wires[role] = f"{role}{kind}"
            graph.input(wires[role], like)
        for copy in range(3):
            graph.add(f"node{kind}.{copy}", node, wires, f"y{kind}.{copy}")
            graph.output(f"y{kind}.{copy}", F16)
            size += sum(array.nbytes for array in node.inputs.values())
    return graph.model(), size
