"""When activations are rounded to int8, and what that costs."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import F32, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import evaluate, tolerance, worst_row_error

from .checks import W4A8, assert_matches, model_of, run, with_attributes

LAYERS = {"dense": Dense(n=256, k=1024, block=128), "experts": Experts(hidden=1024, inter=256, experts=4, block=128)}


def int8_options(target, level):
    """Asks for the GPU's int8 kernels by name, since the planner takes them only where they are faster."""
    names = [name for name in target.variants() if name.startswith(W4A8)]
    if target.on_gpu and not names:
        pytest.skip("this GPU has no W4A8 kernels")
    return {"accuracy_level": str(level)} | ({"variant": ",".join(names)} if names else {})


@pytest.mark.parametrize("kind", LAYERS)
def test_int8_is_never_used_below_level4(target, kind):
    """Rounding to int8 would miss the tolerance that `assert_matches` applies."""
    layer, rng = replace(LAYERS[kind], dtype=F32), np.random.default_rng(0)
    for level in range(4):
        node, feeds = (
            with_attributes(layer, accuracy_level=level if kind == "dense" else None).node(rng),
            layer.feeds(rng, 20),
        )
        with captured_log() as log:
            session = target.session(model_of(node, feeds), int8_options(target, level), log_level=VERBOSE)
            assert_matches(target, session, node, feeds)
            del session
        assert log.variants() and not any(name.startswith(W4A8) for name in log.variants()), log.variants()


def rounded_by_row(x):
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    return np.round(x / step) * step


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep", "xpu-ep", "emulator-ep")
@pytest.mark.parametrize("kind", LAYERS)
def test_error_with_outliers(target, kind):
    """Four channels are larger than the rest. `pytest -s` shows the figures.

    Outliers may add as much error as one int8 scale per input row makes them add, and half as much again.
    """
    layer, rng = LAYERS[kind], np.random.default_rng(0)
    node, plain = layer.node(rng), layer.feeds(rng, 32)
    session = target.session(model_of(node, plain), int8_options(target, 4))
    role = next(iter(plain))
    for factor in (1, 10, 100):
        x = plain[role].copy()
        x[:, 5::256] *= factor
        feeds = plain | {role: x}
        expected = evaluate(fed(node, feeds))
        error = worst_row_error(run(target, session, node, feeds), expected)
        by_row = worst_row_error(evaluate(fed(node, plain | {role: rounded_by_row(x.astype(np.float64))})), expected)
        print(
            f"\n{target} {kind}, outliers x{factor}: worst row {error:.4f}; one scale per row gives {by_row:.4f}",
            flush=True,
        )
        bound = tolerance(layer.dtype, on_gpu=target.on_gpu, int8_activations=True) + 1.5 * by_row * (factor > 1)
        assert error <= bound, f"x{factor}: {error:.4f} > {bound:.4f}"
