"""How a GPU shares out a paged step, whose lengths the host does not know."""

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import BF16, F16

from .paged_node import Paged, Step, check

on_gpus = pytest.mark.targets("cuda-ep", "mock-ep")


@on_gpus
@pytest.mark.parametrize("more", [{}, {"local_window_size": 24}], ids=str)
def test_more_sequences_than_threads_list_their_tiles_and_more_tiles_than_blocks(target, more):
    rng = np.random.default_rng(0)
    sequences = tuple((int(rng.integers(40)), int(rng.choice([0, 1, 2, 3]))) for _ in range(140))
    case = Paged((*sequences, (17, 45)), padding=2, heads=8, kv_heads=1, head_size=16, more=more)
    check(target, case, case.inputs())


@on_gpus
@pytest.mark.parametrize("promise", [0, 1])
@pytest.mark.parametrize(("batch", "longest"), [(3, 1500), (20, 1500), (70, 6200)])
def test_one_long_context_among_short_ones(target, batch, longest, promise):
    sequences = tuple((longest if index == 1 else 7 * index % 50, 1) for index in range(batch))
    case = Paged(sequences, heads=6, kv_heads=6, head_size=8, block_size=64, more={"packed_decode": promise})
    check(target, case, case.inputs())


@on_gpus
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("pasts", "form", "more"),
    [
        ((700,), {"rotary": 64, "sinks": True}, {"heads_first": 1}),
        ((300, 0, 127), {"rotary": 64, "sinks": True}, {"local_window_size": 128}),
        (range(64), {"rotary": 64, "kv_heads": 8, "heads": 8}, {"local_window_size": 20}),
        ((300, 63), {"head_size": 128, "rotary": 32, "norm": True}, {}),
    ],
    ids=["one", "window", "many", "norms"],
)
def test_usual_decode_steps_which_have_kernels_of_their_own(target, pasts, form, more, dtype):
    sequences = (*((past, 1) for past in pasts), (0, 0))
    case = Paged(sequences, padding=1, block_size=64, more=more | {"packed_decode": 1}, **form)
    check(target, case, case.inputs(dtype))


@on_gpus
@pytest.mark.parametrize(
    "case",
    [
        Paged(((300, 1), (5, 1), (40, 1)), rotary=16, more={"packed_decode": 1}),
        Paged(((300, 1), (5, 9), (40, 3)), rotary=16),
        Paged(((50, 1), (5, 70), (40, 3)), rotary=16, more={"local_window_size": 30}),
    ],
)
def test_any_lengths_and_tables_stay_within_the_buffers(target, case):
    """The mock fails on any access outside them."""
    rng, inputs = np.random.default_rng(0), case.inputs()
    session = target.session(case.model(inputs), {"integers": "device"})
    expected = Step(target, session, case, inputs).run()
    for _ in range(12):
        junk = {}
        for name in ("cumulative_sequence_length", "past_seqlens", "block_table"):
            shape, extremes = inputs[name].shape, [-(2**31), -1, 2**29, 2**31 - 1]
            near = rng.integers(inputs[name].max() + 3, size=shape)
            junk[name] = np.where(rng.random(shape) < 0.2, rng.choice(extremes, shape), near).astype(np.int32)
        Step(target, session, case, inputs | junk).run()
    np.testing.assert_equal(Step(target, session, case, inputs).run(), expected)
