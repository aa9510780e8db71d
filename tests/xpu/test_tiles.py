"""Which tile runs, as the log tells it. Each run is also held to the reference."""

import re

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, Dense, Experts, fed
from onnxruntime_ep_nibble.nodes.reference import evaluate, tolerance

from ..ops.checks import assert_close, model_of, run

pytestmark = pytest.mark.targets("xpu-ep", "emulator-ep")
BY_WIDTH = {64: "float_256x64", 65: "float_256x128", 512: "float_256x128", 513: "float_256x256"}


def chosen(target, layer, rows, level=0, **options):
    """Each GEMM's N, with its variant."""
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, rows)
    with captured_log() as log:
        session = target.session(model_of(node, feeds), {"accuracy_level": str(level)} | options, log_level=VERBOSE)
        found = run(target, session, node, feeds)
        del session
    assert_close(found, evaluate(fed(node, feeds)), tolerance(layer.dtype, on_gpu=True, int8_activations=level == 4))
    return {int(n): variant for variant, n in re.findall(r"variant=(\w+) rows=\d+ N=(\d+)", log.text)}


def unquantized(n, dtype=F16):
    """FC1 is `n` wide, and FC2 32. Each expert gets a row per token."""
    return Experts(hidden=32, inter=n, experts=2, dtype=dtype, bits=None, activation="relu")


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("n", BY_WIDTH)
def test_with_many_rows_the_tile_follows_the_width(target, n, dtype):
    found = chosen(target, unquantized(n, dtype), 270)
    assert found == {n: BY_WIDTH[n], 32: "float_256x64"}, found


@pytest.mark.parametrize("rows", [1, 270])
@pytest.mark.parametrize("n", BY_WIDTH)
def test_the_option_fixes_the_tile(target, n, rows):
    found = chosen(target, unquantized(n), rows, variant="float_256x128")
    assert found == {n: "float_256x128", 32: "float_256x128"}, found


@pytest.mark.parametrize(("rows", "tile"), [(1, "8x32_k8"), (8, "8x32_k8"), (9, "32x128"), (64, "64x128")])
def test_few_rows_get_a_small_tile(target, rows, tile):
    found = chosen(target, unquantized(513), rows)
    assert set(found.values()) == {f"float_{tile}"}, found


@pytest.mark.parametrize(
    ("level", "block", "rows", "variant"),
    [
        (0, 32, 1, "quant_8x32_k8"),
        (0, 32, 32, "quant_32x32_k4"),
        (0, 32, 100, "quant_128x256"),
        (4, 32, 1, "w4a8_16x32_k8"),
        (4, 128, 100, "w4a8_256x128"),
        (4, 16, 1, "quant_8x32_k8"),
    ],
)
def test_quantized_weights_go_by_rows_and_level(target, level, block, rows, variant):
    for layer in (Dense(block=block), Experts(inter=128, experts=2, block=block)):
        found = chosen(target, layer, rows, level)
        assert set(found.values()) == {variant}, found
