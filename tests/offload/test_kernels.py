"""The functions of kernels/include/nibble_host.h, each against its description there."""

import ctypes
import threading
import time

import numpy as np
import pytest

from .library import Address, Library, address_of, structure

pytestmark = pytest.mark.targets("mock-ep", "cuda-ep")
F16, BF16 = 1, 2
FP4_BITS = {F16: [(15, 9), (7, 1), (8, 12), (0, 4)], BF16: [(15, 6), (12, 3), (13, 9), (14, 0)]}


def in_cpu_order(codes, bits):
    """`codes` is [strip][channel][depth], here and below."""
    if bits == 16:
        return codes.transpose(0, 2, 1).copy()
    lines = codes.reshape(len(codes), 16, -1, 8 // bits, 4).transpose(0, 2, 1, 3, 4)
    return (lines[..., 0, :] | lines[..., -1, :] << 8 - bits).astype(np.uint8, order="C")


def in_gpu_order(codes, bits, fp4_type):
    if bits == 16:
        return codes
    if bits == 8:
        atoms = codes.reshape(len(codes), 8, 2, -1, 2, 2, 4, 2)
        return np.einsum("ngcpsetk->npgtseck", atoms).astype(np.uint8)
    atoms = np.einsum("ngcasetk->nagtskec", codes.reshape(len(codes), 8, 2, -1, 4, 2, 4, 2)).reshape(-1, 4)
    places = FP4_BITS[fp4_type] if fp4_type else [(4 * i + 3, 4 * i) for i in range(4)]
    return sum(atoms[:, i] >> 3 << sign | (atoms[:, i] & 7) << low for i, (sign, low) in enumerate(places))


@pytest.mark.parametrize(("bits", "fp4_type"), [(4, 0), (4, F16), (4, BF16), (8, 0), (16, 0)])
def test_arranged_values_are_in_the_order_of_the_gemms(target, bits, fp4_type):
    for strips, depth in [(1, 64), (7, 192)]:
        codes = np.random.default_rng(0).integers(1 << bits, size=(strips, 16, depth), dtype=np.uint16)
        expected = in_gpu_order(codes, bits, fp4_type).tobytes() + bytes(64)
        with Library() as gpu:
            source, to = gpu.upload(in_cpu_order(codes, bits)), gpu.upload(np.zeros(len(expected), np.uint8))
            gpu.launch("arrange", source, to, strips, depth, bits, fp4_type != 0, fp4_type or F16)
            assert gpu.download(to, len(expected), np.uint8).tobytes() == expected, (strips, depth)


@pytest.mark.parametrize("slots", [1, 33, 700])
def test_selecting_keeps_the_tiles_of_a_range_in_order(target, slots):
    random = np.random.default_rng(slots)
    places = random.permutation(40).astype(np.int32)
    tiles = random.integers([0, 0, 1, 0], [40, 1000, 17, 1], (slots, 4), np.int32)
    tiles[slots - slots // 8 :] = 0
    with Library() as gpu:
        given, selected, table = (
            gpu.upload(tiles),
            gpu.upload(np.full((slots + 1, 4), -1, np.int32)),
            gpu.upload(places),
        )
        for first, count in [(0, 40), (7, 9), (39, 1), (40, 0)]:
            moved = [[places[expert] - first, row, rows, 0] for expert, row, rows, _ in tiles.tolist() if rows]
            kept = [tile for tile in moved if 0 <= tile[0] < count]
            gpu.launch("select", given, selected, table, slots, first, count)
            found = gpu.download(selected, (slots + 1, 4), np.int32).tolist()
            assert found == kept + [[0] * 4] * (slots - len(kept)) + [[-1] * 4], (first, count)


class Exchange:
    """One layer's hand-over and collection. The host answers a route with its token's input times its place."""

    TOP_K, EXPERTS, LAYER = 3, 8, 5
    IS_ASKING, IS_ACTIVATING = 0, 4  # Words of the mailbox.

    def __init__(self, gpu, tokens, width, host_places):
        random, routes, stride = np.random.default_rng(tokens), tokens * self.TOP_K, -(-width // 8) * 8
        experts, table = random.integers(self.EXPERTS, size=routes), random.permutation(self.EXPERTS)
        self.gpu, self.places, self.rows, self.host_places = (
            gpu,
            table[experts],
            random.permutation(routes),
            host_places,
        )
        self.mailbox, self.sent_places = gpu.pinned(5, np.int32), gpu.pinned(routes, np.int32)
        self.sent, self.answers = gpu.pinned((tokens, width), np.int16), gpu.pinned((routes, stride), np.float32)
        # An odd width also gets a misaligned input.
        self.input = Address(gpu.upload(np.zeros(tokens * width + 1, np.int16)).value + width % 2 * 2)
        self.output, self.count = gpu.upload(np.zeros_like(self.answers)), gpu.upload(np.uint32(0))
        tables = [gpu.upload(array.astype(np.int32)) for array in (experts, self.rows, table)]
        self.routes = structure(*tables, tokens, self.TOP_K, host_places)
        self.cut = stride // 24 * 8  # The answers come in two parts, of which the first may be empty.

    def enqueue(self):
        sent, places, mailbox, answers = map(address_of, (self.sent, self.sent_places, self.mailbox, self.answers))
        row_bytes = self.sent[0].nbytes
        self.gpu.launch("hand_over", self.routes, self.input, sent, places, mailbox, self.count, self.LAYER, row_bytes)
        stride = self.answers.shape[1]
        for flag, first, end in [(self.IS_ACTIVATING, 0, self.cut), (self.IS_ASKING, self.cut, stride)]:
            starts = Address(answers.value + 4 * first * len(self.rows)), Address(self.output.value + 4 * first)
            if end > first:
                self.gpu.launch("collect", self.routes, Address(mailbox.value + 4 * flag), *starts, end - first, stride)

    def products(self, x, places):
        padding = self.answers.shape[1] - x.shape[1]
        return np.pad(np.repeat(x, self.TOP_K, 0) * (places[:, None] + 1), [(0, 0), (0, padding)])

    def answer(self, hand_overs):
        while self.mailbox[1] != hand_overs:
            time.sleep(0.001)
        try:
            first, second = np.hsplit(self.products(self.sent, self.sent_places), [self.cut])
            time.sleep(0.01)  # A GPU that did not wait would be done by now.
            self.answers.flat[: first.size] = first.ravel()
            self.mailbox[self.IS_ACTIVATING] = 0
            time.sleep(0.01)
            self.answers.flat[first.size :] = second.ravel()
        finally:
            self.mailbox[[self.IS_ACTIVATING, self.IS_ASKING]] = 0

    def check(self, enqueue, hand_overs):
        x = np.random.default_rng(hand_overs).integers(1000, size=self.sent.shape, dtype=np.int16)
        self.gpu.copy(self.input, address_of(x), x.nbytes)
        threading.Thread(target=self.answer, args=[hand_overs], daemon=True).start()
        enqueue()
        found, is_hosts = self.gpu.download(self.output, self.answers.shape, np.float32), self.places < self.host_places
        np.testing.assert_array_equal(found[self.rows], self.products(x, self.places) * is_hosts[:, None])
        request = [self.LAYER, len(x)] if is_hosts.any() else [0, 0]
        np.testing.assert_array_equal(self.mailbox, [0, hand_overs, *request, 0])


@pytest.mark.parametrize(("tokens", "width", "host_places"), [(1, 520, 8), (3, 21, 4), (200, 24, 5), (2, 16, 0)])
def test_the_hosts_answers_come_back_directly_and_from_a_recording(target, tokens, width, host_places):
    with Library() as gpu:
        exchange = Exchange(gpu, tokens, width, host_places)
        exchange.check(exchange.enqueue, 1)
        gpu.enqueue("record_begin")
        exchange.enqueue()
        gpu.enqueue("record_end", ctypes.byref(recording := Address()))
        gpu.callback(gpu.call, "record_destroy", 0, recording)
        for hand_overs in (2, 3):
            exchange.check(lambda: gpu.enqueue("replay", recording), hand_overs)


def through_a_ring(awaits_copies, awaits_readers):
    """Says whether 600 rows arrive whole through three slots, each with its own stream, with no wait until the end."""
    with Library() as gpu:
        rows = gpu.pinned((600, 4), np.int32)
        rows[:] = np.arange(rows.size).reshape(rows.shape)
        output, ring = gpu.upload(rows * 0), [(gpu.upload(rows[0]), gpu.new_stream()) for _ in range(3)]
        for index in range(-len(ring), len(rows)):
            slot, stream = ring[index % len(ring)]
            if index >= 0:
                if awaits_copies:
                    gpu.enqueue("stream_follow", stream)
                gpu.copy(Address(output.value + index * rows[0].nbytes), slot, rows[0].nbytes)
            if awaits_readers:
                gpu.enqueue("stream_follow", gpu.stream, stream=stream)
            if index + len(ring) < len(rows):
                gpu.copy(slot, address_of(rows[index + len(ring)]), rows[0].nbytes, stream)
        return np.array_equal(gpu.download(output, rows.shape, np.int32), rows)


def test_streams_follow_each_other_both_ways(target):
    assert through_a_ring(awaits_copies=True, awaits_readers=True)


@pytest.mark.targets("mock-ep")
def test_the_mock_gives_wrong_data_if_either_stream_fails_to_follow(target):
    assert not through_a_ring(awaits_copies=False, awaits_readers=True)
    assert not through_a_ring(awaits_copies=True, awaits_readers=False)


@pytest.mark.targets("mock-ep")
@pytest.mark.alone(NIBBLE_MOCK_WAIT_SECONDS="0")
def test_the_mock_fails_where_a_gpu_would_hang_or_fault(target):
    with Library() as gpu:
        exchange = Exchange(gpu, 1, 8, Exchange.EXPERTS)
        assert gpu.symbols.nibble_mock_pinned_bytes() > 0
        exchange.enqueue()
        with pytest.raises(RuntimeError, match="the host never answers"):
            gpu.enqueue("stream_sleep")
        unpinned = np.zeros(512, np.uint8)
        gpu.launch("arrange", address_of(unpinned), gpu.upload(unpinned), 1, 64, 4, 0, F16)
        with pytest.raises(RuntimeError, match="not live device memory"):
            gpu.enqueue("stream_sleep")
    assert gpu.symbols.nibble_mock_pinned_bytes() == 0
