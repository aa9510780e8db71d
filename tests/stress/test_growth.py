"""At ten times the tokens, a run needs at most ten times the memory."""

import bisect

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import FATAL
from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.layers import F32, Dense, Experts

from ..memory import MIB, NO_HEAP_SLACK, held_bytes, host_leaving
from ..ops.cases import LEVEL4
from ..ops.checks import ORT_ERRORS, model_of

LAYERS = [Dense(n=16, k=2048), Experts(hidden=32, inter=512, experts=8, top_k=4)]
STEP = MIB // 8


def bound(target, layer, rows):
    """A model, its inputs and its output."""
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, rows)
    inputs = {f"x{index}": Buffer.holding(target, values) for index, values in enumerate(feeds.values())}
    output = Buffer(target, layer.dtype, (rows, layer.n if isinstance(layer, Dense) else layer.hidden))
    return model_of(node, feeds), inputs, {"y": output}


def least_memory(target, layer, options, rows):
    """What a first run needs beside its inputs and output: the least with which it succeeds, to a step."""
    model, *tensors = bound(target, layer, rows)

    def succeeds(spare):
        session = target.session(model, options, threads=1, log_level=FATAL)
        binding = bind(session, *tensors)
        try:
            with host_leaving(spare):
                session.run_with_iobinding(binding)
        except (*ORT_ERRORS, MemoryError):
            return False
        return True

    spares = range(STEP, 256 * MIB, STEP)
    return spares[bisect.bisect_left(spares, True, key=succeeds)]


@pytest.mark.alone(**NO_HEAP_SLACK)
@pytest.mark.targets("cpu-ep")
def test_on_the_host(target):
    for layer in LAYERS:
        for options in ({}, LEVEL4):
            few, many = (least_memory(target, layer, options, rows) for rows in (300, 3000))
            assert few > STEP, f"{layer}: the limit has no effect"
            assert many <= 10 * few, f"{layer} with {options}: {few} bytes, then {many}"


def device_scratch(target, layer, rows):
    model, *tensors = bound(target, layer, rows)
    session = target.session(model)
    binding, before = bind(session, *tensors), held_bytes(target)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return held_bytes(target) - before


@pytest.mark.alone
@pytest.mark.targets("mock-ep")
def test_on_a_gpu(target):
    """The mock counts bytes where a driver counts pages. One of the sizes would show a rounding to powers of two."""
    for layer in (Dense(n=16, k=2048, dtype=F32), LAYERS[1]):
        for rows in (300, 380, 480):
            few, many = (device_scratch(target, layer, rows * factor) for factor in (1, 10))
            assert 0 < few < many <= 10 * few, f"{layer} at {rows} rows: {few} bytes, then {many}"
