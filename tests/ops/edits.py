"""Changes that turn a case's random tensors into a particular situation.

Each takes tensors by input name. It is called on the weights and then on each run's inputs, and changes those
that it finds.
"""

import ml_dtypes
import numpy as np


def prepared(layer, **changes):
    """The node and one run's inputs; each of `changes` maps the input of that name, or None, to its replacement."""
    rng = np.random.default_rng(0)
    node, feeds = layer.node(rng), layer.feeds(rng, 5)
    for name, function in changes.items():
        tensors = feeds if name in feeds else node.inputs
        if (changed := function(tensors.pop(name, None))) is not None:
            tensors[name] = np.ascontiguousarray(changed)
    return node, {name: feeds[name] for name in layer.feeds(rng, 5)}


def change(**functions):
    """Replaces each named tensor by a function of it. The type stays."""

    def edit(tensors):
        for name in functions.keys() & tensors.keys():
            old = tensors[name]
            tensors[name] = np.ascontiguousarray(functions[name](old.astype(np.float64))).astype(old.dtype)

    return edit


def fill(**values):
    return change(**{name: lambda old, value=value: np.full(old.shape, value) for name, value in values.items()})


def scale(**factors):
    return change(**{name: lambda old, factor=factor: old * factor for name, factor in factors.items()})


def graded(largest):
    """Multiplies the first axis by factors from 1 / `largest` to `largest`."""
    return lambda old: (old.T * np.geomspace(1 / largest, largest, len(old))).T


def put(*entries):
    """Sets (index, value) pairs."""

    def function(old):
        for index, value in entries:
            old[index] = value
        return old

    return function


def signed_zeros(logits):
    return np.copysign(0.0, logits)


def last_experts_win(logits):
    return np.broadcast_to(np.arange(logits.shape[1]) / 4, logits.shape)


def dealt(counts):
    """Logits that send `counts[e]` tokens, scattered, to expert e."""
    winners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    return lambda _: np.eye(len(counts))[winners]


def mostly_masked(logits):
    return np.where(logits < np.sort(logits, axis=1)[:, [-3]], -np.inf, logits)


def near_rivals(logits):
    """Close enough for the sparse mixer to share, of either sign, and on a grid that never meets its threshold."""
    sizes = np.clip(np.round(128 + 4 * logits), 112, 144) / 32
    return sizes * np.where(np.arange(len(logits)) % 2, -1, 1)[:, None]


def central_zeros(tensors):
    """Zero points of 6 to 9, near the mean of the random int4 codes, as a quantizer's are.

    One far from it, shared by a whole channel, makes the output follow the plain sum of the row's activations. Where
    that sum cancels, no rounding to int8 keeps the relative error small.
    """
    for name in {"fc1_zero_points", "fc2_zero_points"} & tensors.keys():
        tensors[name] = (tensors[name] & 0x33) + 0x66


def blank_blocks(tensors):
    """Gives the first 32 depths of raw FP4 codes zeros of both signs, and the largest scale that there is."""
    if "fc1_scales" in tensors:
        scales = tensors["fc1_scales"]
        tensors["fc1_experts_weights"][..., :16] = 0x80
        scales[..., 0] = ml_dtypes.finfo(scales.dtype).max


def faint_blocks(tensors):
    """Only FC1's first 32 depths get any input, and their scales are 2^20 times smaller than the others."""
    if "fc1_scales" in tensors:
        scales = tensors["fc1_scales"]
        scales[..., 1:] = 2.0**20 * scales[..., :1].astype(np.float32)
    if "input" in tensors:
        tensors["input"][..., 32:] = 0


def same_signs(tensors):
    """Keeps a sum from cancelling, which a row of a single number could not be judged through."""
    change(A=np.abs, scales=np.abs, B=lambda codes: codes.astype(np.uint8) | 0x88)(tensors)
