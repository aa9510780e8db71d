"""Seeded random nodes through ONNX Runtime, on every back end. `tests/fuzz` tries far more, on the CPU alone."""

import os
from dataclasses import replace

import numpy as np

from onnxruntime_ep_nibble._log import FATAL
from onnxruntime_ep_nibble._runtime import Buffer
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, MXFP4, NVFP4, Dense, Experts
from onnxruntime_ep_nibble.nodes.reference import INPUT_NAMES

from ..faults.families import variants
from ..memory import small_session
from ..ops.cases import LEVEL4, Case
from ..ops.checks import ORT_ERRORS, Trial, model_of

TYPES = (F32, F16, BF16)
BLOCKS = (16, 32, 32, 64, 128, 512)
ACTIVATIONS = ("swiglu", "swiglu", "geglu", "silu", "gelu", "relu", "relu2", "identity")
WILD = (-(2**63), -1, 0, 1, 2, 3, 8, 48, 2**24 + 1, 2**31, 2**32 + 32, 2**62, 2**63 - 1)


def seeds(count):
    first, _, end = os.environ.get("NIBBLE_FUZZ_SEEDS", f"0..{count}").partition("..")
    return range(int(first), int(end))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def flag(rng, odds=2):
    return bool(rng.integers(odds) == 0)


def size(rng, multiple=1):
    """Not so small that a whole row of results can cancel."""
    return int(-(-rng.integers(24, 200) // multiple) * multiple)


def random_dense(rng):
    bits, block = pick(rng, (2, 4, 4, 8)), pick(rng, BLOCKS)
    layer = Dense(size(rng), size(rng), pick(rng, TYPES), bits, block, zeros=flag(rng), bias=flag(rng))
    if bits > 2 and flag(rng, 5):
        order = {"weight_prepacked": pick(rng, (1, 2))}
        layer = replace(layer, n=size(rng, 4), k=size(rng, max(64, block)), attributes=order)
    return replace(layer, float_zeros=flag(rng, 6), g_idx=flag(rng, 6))


def random_expert_format(rng):
    """Arguments of `Experts`, and what its sizes must then be multiples of."""
    if flag(rng, 6):
        return {"bits": None}, 1
    if flag(rng, 4):
        return pick(rng, (MXFP4, NVFP4)), 32
    bits = pick(rng, (2, 4, 4, 8))
    chosen = {"bits": bits, "block": pick(rng, (None, *BLOCKS)), "zeros": flag(rng), "router_weights": flag(rng, 4)}
    if bits > 2 and flag(rng, 5):
        return chosen | {"cuda_shape": True, "attributes": {"weights_prepacked": 1}}, 64
    return chosen, 8 // bits


def random_experts(rng):
    (chosen, multiple), experts = random_expert_format(rng), int(rng.integers(1, 7))
    sizes = size(rng, multiple), size(rng, multiple), experts, int(rng.integers(experts)) + 1
    return Experts(*sizes, pick(rng, TYPES), bias=flag(rng), activation=pick(rng, ACTIVATIONS), fc3=flag(rng), **chosen)


def random_layer(rng):
    layer = pick(rng, (random_dense, random_experts))(rng)
    return replace(layer, fc3=False) if getattr(layer, "activation", "") == "geglu" else layer


def test_a_valid_node_matches_the_reference(target):
    for seed in seeds(60 if target.backend in ("cpu", "cuda") else 25):
        rng = np.random.default_rng(seed)
        layer, rows = random_layer(rng), (int(rng.integers(1, 5)), int(rng.integers(0, 40)))
        options = LEVEL4 if layer.bits and flag(rng, 3) else {}
        trial = Trial(Case(layer, rows, options=options, fed_weights=flag(rng, 5), skew=seed % 2, name=str(seed)))
        try:
            for variant in (None, pick(rng, variants(target, trial))):
                trial.check(target, variant)
        except Exception as error:
            error.add_note(f"NIBBLE_FUZZ_SEEDS={seed}..{seed + 1}: {trial.case}")
            raise


def damaged_array(rng, array):
    axis = rng.integers(array.ndim) if array.ndim else None
    changes = [
        lambda: array.astype(np.float32).astype(pick(rng, (*TYPES, np.uint8, np.int8, np.int32, np.float64))),
        lambda: np.resize(array, ()),
        lambda: array.ravel(),
        lambda: array[None],
        lambda: array.T.copy(),
        lambda: np.concatenate([array, array], axis),
        lambda: np.delete(array, np.s_[: pick(rng, (1, 2**30))], axis),
    ]
    return pick(rng, changes)()


def damage(rng, node, feeds):
    tensors = feeds if flag(rng, 4) else node.inputs
    role, kind = pick(rng, list(tensors)), rng.integers(8)
    if kind < 3:
        name = pick(rng, list(node.attributes))
        node.attributes[name] = pick(rng, WILD if kind else ("fp4", "swiglu", 0.5, [1, 2], *WILD[:3]))
    elif kind == 3 and tensors is node.inputs and len(tensors) > 1:
        del tensors[role]
    elif kind == 4 and (absent := [name for name in INPUT_NAMES[node.op] if name not in node.inputs | feeds]):
        node.inputs[pick(rng, absent)] = tensors[role]
    else:
        tensors[role] = damaged_array(rng, tensors[role])


def attempt(target, rng, node, feeds):
    """The error, if there is one."""
    if flag(rng, 4):
        node, feeds = replace(node, inputs={}), feeds | node.inputs
    try:
        session = target.session(model_of(node, feeds, fixed_axes=0), log_level=FATAL, threads=1)
        binding = session.io_binding()
        held = [Buffer.holding(target, values) for values in feeds.values()]
        for index, buffer in enumerate(held):
            buffer.bind(binding, "bind_input", f"x{index}")
        binding.bind_output("y")
        session.run_with_iobinding(binding)
    except ORT_ERRORS as error:
        return str(error)
    return None


def test_a_damaged_node_is_an_error_and_never_a_crash(target):
    errors = []
    for seed in seeds(300):
        rng = np.random.default_rng(seed)
        layer = random_layer(rng)
        node, feeds = layer.node(rng), layer.feeds(rng, 1)
        for _ in range(pick(rng, (1, 1, 2, 3))):
            damage(rng, node, feeds)
        print(f"NIBBLE_FUZZ_SEEDS={seed}..{seed + 1}", flush=True)  # a crash leaves no other trace
        errors.append(attempt(target, rng, node, feeds))
        assert "internal error" not in (errors[-1] or ""), f"seed {seed}: {errors[-1]}"
    assert sum(error is not None for error in errors) >= len(errors) // 2, "most of the damage goes unnoticed"
    small_session(target, Experts())
