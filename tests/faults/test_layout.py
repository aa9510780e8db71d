"""Faults in which a kernel reads weights in another byte order than they have, and says nothing."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import F32, Dense, Experts

from ..ops.cases import Case
from ..ops.checks import with_attributes
from ..ops.edits import change
from .families import DENSE, EXPERTS, ROWS, check_every_family

SCALES = {
    "blocks": (32, change()),
    "per-channel": (None, change()),
    "per-channel-3d": (None, change(fc1_scales=lambda s: s[..., None], fc2_scales=lambda s: s[..., None])),
}


@pytest.mark.parametrize("scales", SCALES)
def test_raw_weights_read_as_prepacked(target, scales):
    """The attribute decides, whatever the shape suggests. Without it the shape does, alike on every device."""
    block, edit = SCALES[scales]
    for cuda_shape in (False, True):
        for marked in (0, 1, None):
            layer = with_attributes(replace(EXPERTS, block=block, cuda_shape=cuda_shape), weights_prepacked=marked)
            check_every_family(target, Case(layer, (1, 17), edit))


@pytest.mark.parametrize(
    "layer",
    [
        with_attributes(DENSE, weight_prepacked=1),
        replace(DENSE, dtype=F32, zeros=True, bias=True),
        replace(EXPERTS, cuda_shape=True, bias=True),
        Experts(hidden=72, inter=40, bits=None, activation="relu"),
    ],
    ids=["dense-sm80", "dense", "experts", "unquantized"],
)
def test_prepacking_switched_off(target, layer):
    """ORT then never offers a kernel its weights, and one that repacks only at that offer reads raw bytes."""
    check_every_family(target, Case(layer, ROWS, config={"session.disable_prepacking": "1"}))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("order", [0, 1, 2], ids=["raw", "sm80", "sm90"])
def test_layout_chosen_by_the_device_and_not_the_kernel(target, order, bits):
    """Rows of the identity fetch the weights themselves, so no tolerance can hide two that have changed places."""
    layer = Dense(n=64, k=128, bits=bits, block=64, attributes={"weight_prepacked": order})
    identity = change(A=lambda x: np.eye(layer.k)[(np.arange(len(x)) + 37 * len(x)) % layer.k], scales=np.ones_like)
    check_every_family(target, Case(layer, (*ROWS, 128, 3, 5, 8), identity, exact=True))
