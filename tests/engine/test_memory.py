"""Buffers, their queued copies, and how much memory is free."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.engine.memory import Buffer, OutOfMemoryError, free_bytes
from tests.decoder.net import on_providers

from .test_sampler import place_of

MIB = 1 << 20


def mock_count(name):
    function = getattr(
        ctypes.CDLL(Path(nibble.get_library_path()).with_name("libnibble_cuda.so")), f"nibble_mock_{name}"
    )
    function.restype = ctypes.c_int64
    return function()


@on_providers
def test_copies_of_any_size_and_offset_happen_in_their_order(target):
    random, place, expected = np.random.default_rng(0), place_of(target), np.zeros((2, 9000), np.uint8)
    buffers = [Buffer.holding(place, zeros) for zeros in expected]
    for size in [0, 1, 2, 15, 16, 17, 33, 4095, 4096, 4097] * 3:
        values, (at, start, to) = random.integers(0, 256, size, np.uint8), random.integers(0, 4000, 3).tolist()
        buffers[0].send(values if size % 2 else values.tobytes(), at)
        expected[0, at : at + size] = values
        values[:] = 0
        buffers[1].copy_from(buffers[0], start, to, size)
        expected[1, to : to + size] = expected[0, start : start + size]
    assert np.array_equal([buffer.read() for buffer in buffers], expected)
    for offset in (-1, 8999):
        with pytest.raises(ValueError, match="do not fit"):
            buffers[0].send(b"ab", offset)


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_uploads_survive_the_reuse_of_pinned_memory(target):
    values = np.arange(10 * MIB, dtype=np.int32)
    assert np.array_equal(Buffer.holding(place_of(target), values).read(), values)


@pytest.mark.targets("mock-ep")
def test_copies_do_not_wait(target):
    first, second = (Buffer.holding(place_of(target), np.zeros(500, np.int32)) for _ in range(2))
    slow_calls, pending = mock_count("slow_calls"), mock_count("pending")
    for turn in range(20):
        first.send(np.full(500, turn, np.int32))
        second.copy_from(first, 0, 4 * turn, 4)
    assert (mock_count("slow_calls"), mock_count("pending")) == (slow_calls, pending + 40)
    assert second.read(20).tolist() == list(range(20))


@pytest.mark.targets("mock-ep")
@pytest.mark.alone(NIBBLE_MOCK_MEMORY_BYTES=str(40 * MIB))
def test_growing_strands_no_memory_and_a_full_device_stays_usable(target):
    place, size = place_of(target), MIB + 4
    caches = [Buffer(place, np.uint8, [size]) for _ in range(3)]
    for index, cache in enumerate(caches):
        cache.send(bytes([index + 1]), size - 1)
    with pytest.raises(OutOfMemoryError, match="out of memory on the GPU"):
        while True:
            for index in range(3):
                grown = Buffer(place, np.uint8, [2 * caches[index].size])
                grown.copy_from(caches[index], 0, 0, caches[index].size)
                caches[index] = grown
    del cache
    held = sum(cache.size for cache in caches)
    assert (
        held == 24 * size == mock_count("held_bytes") == int(os.environ["NIBBLE_MOCK_MEMORY_BYTES"]) - free_bytes(place)
    )
    assert [cache.read(size)[-1] for cache in caches] == [1, 2, 3]


@on_providers
def test_too_large_a_buffer_is_an_error(target):
    assert 0 < free_bytes(place_of(target)) < 1 << 50
    with pytest.raises(OutOfMemoryError):
        Buffer(place_of(target), np.uint8, [1 << 60])
