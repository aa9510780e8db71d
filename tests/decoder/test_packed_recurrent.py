"""The recurrent operators on packed sequences: the standard ones, and ours with a pool of states."""

from functools import partial

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32

from ..ops.checks import ORT_ERRORS, assert_names
from .net import Bound, each_float, on_providers, open_net
from .packed_recurrent_net import PackedNet, cumulative
from .recurrent_net import check, convolve
from .test_recurrent import delta_net
from .test_recurrent_fusion import BLOCKS, logged_runs

SLOTS = 9
# Each sequence's tokens, the slots that it reads and writes, and the tokens of padding.
STEPS = {
    "decode": ([1, 1, 1, 1, 0, 0], [(3, 3), (0, 5), (0, -1), (-1, 8), (0, 1), (-1, -1)], 2),
    "short": ([1, 0, 5, 2], [(2, 2), (4, 6), (-1, 0), (4, 1)], 3),
    "mixed": ([1, 1, 0, 35, 2, 49, 0], [(1, 1), (7, 2), (7, 3), (7, 0), (5, -1), (-1, 8), (-1, -1)], 19),
}


def built(fill, step, dtype=F16, **form):
    lengths, states, padding = STEPS[step] if isinstance(step, str) else step
    net = PackedNet(dtype, lengths, states, states and SLOTS, **{"packed_decode": 1} | form)
    return net.returning(*fill(net, sum(lengths) + padding))


def standard(lengths, dtype=F32):
    """As in onnxruntime-genai's paged exports."""
    return built(BLOCKS["genai_delta_net"], (lengths, None, 0), dtype, axes=1)


def convolution(net, tokens, channels=37, last=1, **form):
    x = net.input(*net.lead(tokens), channels) if last or len(net.lead(0)) == 1 else net.input(1, channels, tokens)
    return convolve(net, x, None, [channels], last=last, **form)


def recurrence(net, tokens, **form):
    return delta_net(net, net.lead(tokens), **form)


ALONE = {
    "odd channels": convolution,
    "channels first": partial(convolution, last=0, taps=3),
    "one tap": partial(convolution, taps=1),
    "odd sizes": partial(recurrence, heads=(1, 3), sizes=(7, 5)),
    "wide values": partial(recurrence, heads=(1, 1), sizes=(24, 136)),
    "Qwen's head": partial(recurrence, heads=(1, 1), sizes=(128, 128), packed=True),
}


@on_providers
@pytest.mark.parametrize(("step", "dtype"), [("decode", F16), ("short", F32), ("mixed", F16), ("mixed", BF16)], ids=str)
@pytest.mark.parametrize("block", BLOCKS)
def test_blocks(target, block, step, dtype):
    check(target, built(BLOCKS[block], step, dtype), runs=2 if step == "decode" else 1, integers="device")


@on_providers
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("case", ALONE)
def test_operators_alone(target, case, step):
    check(target, built(ALONE[case], step, F32))


@on_providers
@pytest.mark.parametrize("block", ["genai", "mamba"])
def test_blocks_without_fusion(target, block):
    check(target, built(BLOCKS[block], "mixed"), fusion=0)


@on_providers
@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_step_is_one_launch_that_a_gpu_replays(target, block, axes):
    net = built(BLOCKS[block], "decode", axes=axes)
    # Here the pools are apart from their pasts, so each is first copied.
    count, ways = 1 + len(net.pasts), ["direct", "recorded", "replayed"] if target.on_gpu else ["direct"] * 3
    found = logged_runs(target, net, 3)
    assert found == [(count, how) for how in ways], found


@on_providers
@pytest.mark.parametrize("step", [([2, 0, 1], [(0, 0), (1, 2), (3, 3)], 0), ([0], [(0, 1)], 1), ([0], [(0, 1)], 0)])
def test_as_many_tokens_as_sequences_need_not_be_a_decode_step(target, step):
    check(target, built(BLOCKS["qwen"], step, packed_decode=0))


@on_providers
@each_float
@pytest.mark.parametrize("lengths", [[1, 1, 1], [3, 1, 40, 17]], ids=str)
def test_the_standard_operators(target, lengths, dtype):
    check(target, standard(lengths, dtype))


@on_providers
def test_the_standard_operators_are_one_launch(target):
    found = logged_runs(target, standard([2, 1]))
    assert found == [(1, "direct")], found


@pytest.mark.targets("cpu-ort")
def test_the_reference_agrees_with_onnx_runtime(target):
    net = standard([3, 1, 20])
    Bound(target, open_net(target, net), net).check()


@on_providers
def test_one_plan_serves_any_lengths(target):
    """There are more sequences than a warp has lanes, and more long ones than a GPU starts on at once."""
    batch, tokens, rng = 40, 150, np.random.default_rng(0)
    net = PackedNet(F16, [0] * batch, [(-1, -1)] * batch, batch)
    x, history = convolution(net, tokens, 24)
    y, state = recurrence(net, tokens, heads=(1, 1), sizes=(8, 8))
    net.returning(x, history, y, state)
    bound = Bound(target, open_net(target, net, integers="device"), net)
    for spread in (0.05, 0.3, 3):
        lengths = rng.multinomial(tokens - rng.integers(3), rng.dirichlet([spread] * batch))
        states = np.repeat(rng.permutation(batch), 2).reshape(-1, 2).astype(np.int32)
        bound.write(net.feeds | {net.bounds: cumulative(lengths), net.states: states})
        bound.check()


def rows_of(net, index):
    return slice(*net.feeds[net.bounds][index : index + 2])


def by_token(net):
    """The names of such inputs."""
    return [name for name in net.feeds if name not in (net.bounds, net.states, *net.pasts.values())]


def expect_the_same(net, index, found, expected, rows=None):
    """The bits of one sequence's output and states."""
    target = net.feeds[net.states][index, 1]
    for name in net.outputs:
        own, usual = (
            ((0, rows or rows_of(net, index)), (0, rows_of(net, index))) if name not in net.pasts else (target, target)
        )
        if name not in net.pasts or target >= 0:
            assert found[name][own].tobytes() == expected[name][usual].tobytes(), f"sequence {index} has another {name}"


@on_providers
@pytest.mark.parametrize("block", ["qwen", "lfm2"])
def test_a_nan_stays_in_its_sequence(target, block):
    net = built(BLOCKS[block], "mixed")
    bound, feeds = Bound(target, open_net(target, net), net), {name: x.copy() for name, x in net.feeds.items()}
    expected = bound.run()
    for name in by_token(net):
        for rows in (rows_of(net, 0), rows_of(net, 4), slice(feeds[net.bounds][-1], None)):
            feeds[name][0, rows] = np.nan
    for name in net.pasts.values():
        feeds[name][np.arange(SLOTS) != 7] = np.nan
    bound.write(feeds)
    found = bound.run()
    for index in (1, 2, 3, 5):
        expect_the_same(net, index, found, expected)


@pytest.mark.targets("cpu-ep")
@pytest.mark.parametrize("block", BLOCKS)
def test_a_sequence_has_the_same_bits_alone(target, block):
    net = built(BLOCKS[block], "mixed", F32)
    session = open_net(target, net)
    together = Bound(target, session, net).run()
    for index, length in enumerate(STEPS["mixed"][0]):
        feeds = net.feeds | {name: net.feeds[name][:, rows_of(net, index)] for name in by_token(net)}
        feeds |= {net.bounds: cumulative([length]), net.states: feeds[net.states][index : index + 1]}
        expect_the_same(net, index, Bound(target, session, net, feeds).run(), together, slice(length))


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.parametrize("step", STEPS)
def test_any_integers_on_the_device_are_safe(target, step):
    net, rng = built(BLOCKS["qwen"], step), np.random.default_rng(0)
    bound = Bound(target, open_net(target, net, integers="device"), net)
    values = np.array([-(2**31), -2, -1, 0, 1, 5, SLOTS - 1, SLOTS, 33, 106, 107, 108, 2**31 - 1], np.int32)
    for _ in range(4):
        bound.write(net.feeds | {name: rng.choice(values, net.feeds[name].shape) for name in (net.bounds, net.states)})
        bound.run()
    bound.write(net.feeds)
    bound.check()


# Integers that spoil a run of three tokens, and what the error says.
BAD_INTEGERS = {
    "a late start": ([1, 1, 2, 3], None, "rise from 0"),
    "a step back": ([0, 2, 1, 3], None, "rise from 0"),
    "too many tokens": ([0, 1, 2, 4], None, "at most 3"),
    "a broken promise": ([0, 2, 2, 3], None, "packed_decode"),
    "no sequence": ([0], None, r"batch \+ 1"),
    "another batch": (None, [(0, 0), (1, 1)], r"states.*\[2, 2\]"),
    "a slot past the pool": (None, [(0, 0), (1, 1), (SLOTS, 2)], f"{SLOTS} slots"),
    "two writers": (None, [(0, 4), (1, 1), (2, 4)], "slot 4"),
    "a writer and a reader": (None, [(0, 0), (1, 1), (1, 2)], "slot 1"),
}


@on_providers
@pytest.mark.parametrize("block", ["mamba", "lfm2"])
def test_bad_integers_are_named_and_the_session_goes_on(target, block):
    net = built(BLOCKS[block], ([1, 1, 1], [(0, 0), (1, 1), (2, 2)], 0), F32)
    session = open_net(target, net)
    for *integers, cause in BAD_INTEGERS.values():
        session.run(None, net.feeds)
        spoiled = {name: np.array(x, np.int32) for name, x in zip((net.bounds, net.states), integers, strict=True) if x}
        with pytest.raises(ORT_ERRORS) as error:
            session.run(None, net.feeds | spoiled)
        assert_names(error.value, f"NibblePacked.*{cause}")
    Bound(target, session, net).check()


@pytest.mark.large
@pytest.mark.targets("cpu-ep", "cuda-ep")
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_pool_may_pass_4_gb(target, tokens):
    net = built(partial(recurrence, heads=(1, 4), sizes=(128, 128)), ([tokens], [(SLOTS - 2, SLOTS - 1)], 0))
    session, [(present, past)] = open_net(target, net), net.pasts.items()
    pool = np.zeros((2**14 + SLOTS, *net.feeds[past].shape[1:]), F32)
    pool[-SLOTS:] = net.feeds[past]
    found = session.run(None, net.feeds | {past: pool, net.states: net.feeds[net.states] + 2**14})
    found = dict(zip(net.outputs, found, strict=True))
    net.judge(target, net.feeds, found | {present: found[present][-SLOTS:]})
