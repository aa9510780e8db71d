"""The one list of operator cases, run on every back end and through both entry points."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, MXFP4, NVFP4, Dense, Experts

from . import edits
from .edits import change, fill, graded, put, scale

TYPES = {"f32": F32, "f16": F16, "bf16": BF16}
HALF_TYPES = {"f16": F16, "bf16": BF16}
GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.25}
FP4 = {"mxfp4": MXFP4, "nvfp4": NVFP4}
LEVEL4 = {"accuracy_level": "4"}


@dataclass(frozen=True)
class Case:
    layer: Dense | Experts
    rows: tuple = (1, 3, 70)  # one run each, on one session; a tuple gives all the leading axes
    edit: Callable = lambda tensors: None
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    fed_weights: bool = False
    skew: int = 0  # elements by which inputs and outputs are off their alignment
    exact: bool = False
    unspecified_rows: int = 0  # leading rows whose output is not judged
    name: str = ""

    def build(self):
        """The node with its constant inputs, and the other inputs of each run."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        node = self.layer.node(rng)
        runs = [self.layer.feeds(rng, *np.atleast_1d(lead)) for lead in self.rows]
        if self.fed_weights:  # new ones each run, so that a cached copy shows
            runs, node = [feeds | self.layer.node(rng).inputs for feeds in runs], replace(node, inputs={})
        for tensors in (node.inputs, *runs):
            self.edit(tensors)
        return node, runs


def dense_formats():
    for (name, dtype), bits, zeros in product(TYPES.items(), (4, 8), (False, True)):
        layer = Dense(dtype=dtype, bits=bits, zeros=zeros, bias=not zeros)
        yield f"{name}-int{bits}-{'zeros' if zeros else 'bias'}", Case(layer)
    for block, bits in product((16, 64, 128, 256, 512, 1024), (4, 8)):
        yield f"int{bits}-block{block}", Case(Dense(n=24, k=1280, bits=bits, block=block, zeros=bits == 4))
    for (name, order), bits in product({"raw": 0, "sm80": 1, "sm90": 2}.items(), (4, 8)):
        layer = Dense(n=64, k=128, bits=bits, block=64, attributes={"weight_prepacked": order})
        yield f"int{bits}-{name}", Case(layer)
    yield "flat-scales", Case(Dense(zeros=True), edit=change(scales=np.ravel, zero_points=np.ravel))
    yield "default-bits", Case(Dense(attributes={"bits": None}))
    for level in (1, 2, 3):
        yield f"level{level}", Case(Dense(dtype=F32, attributes={"accuracy_level": level}), (3,))
    for (name, dtype), (bits, block) in product(TYPES.items(), ((4, 16), (4, 32), (4, 128), (8, 64))):
        layer = Dense(dtype=dtype, bits=bits, block=block, zeros=block != 32, attributes={"accuracy_level": 4})
        yield f"level4-{name}-int{bits}-block{block}", Case(layer)


def dense_widened_formats():
    """2 bits, float zero points and g_idx, alone and with all that they can meet."""
    small, rows = Dense(n=21, k=141, bias=True), (1, 19)
    formats = {
        "int2": replace(small, bits=2),
        "int2-zeros": replace(small, bits=2, zeros=True),
        "float-zeros": replace(small, float_zeros=True),
        "g_idx-zeros": replace(small, g_idx=True, zeros=True),
    }
    nans = put((1, np.nan), (np.s_[3, -1], np.nan))
    for kind, layer in formats.items():
        for name, dtype in TYPES.items():
            yield f"{name}-{kind}", Case(replace(layer, dtype=dtype), rows)
        yield f"{kind}-level4", Case(layer, rows, options=LEVEL4)
        yield f"{kind}-flat", Case(layer, (2,), change(scales=np.ravel, zero_points=np.ravel))
        yield f"{kind}-fed-weights", Case(layer, (1, 2), fed_weights=True)
        yield f"{kind}-nan-rows", Case(layer, (5,), change(A=nans))
        yield f"{kind}-huge-scales", Case(layer, (2,), scale(scales=5e5, A=1e-3))
    for block in (16, 128, 512):
        yield f"int2-block{block}", Case(replace(small, k=601, bits=2, block=block, zeros=block != 128), rows)
    yield "int2-k1", Case(Dense(k=1, bits=2, block=16), rows)
    for bits in (2, 4, 8):
        layer = replace(small, bits=bits, dtype=F32)
        yield f"int{bits}-g_idx", Case(replace(layer, g_idx=True), (2,))
        layer = replace(layer, float_zeros=True)
        yield f"int{bits}-g_idx-float-zeros", Case(replace(layer, g_idx=True), (2,))
        yield f"int{bits}-whole-float-zeros", Case(layer, rows, change(zero_points=np.round))
        for name, zero in {"fraction": 0.5, "negative": -7, "large": 2**bits + 6}.items():
            edit = change(zero_points=lambda zeros, zero=zero: put((np.s_[-1, -1], zero))(np.round(zeros)))
            yield f"int{bits}-one-{name}-float-zero", Case(layer, (2,), edit)
    shuffled = formats["g_idx-zeros"]
    yield "g_idx-in-order", Case(shuffled, rows, change(g_idx=np.sort))
    yield "g_idx-uneven", Case(shuffled, rows, change(g_idx=lambda groups: np.where(groups < 3, 4, groups)))
    yield "g_idx-padded", Case(shuffled, rows, change(g_idx=lambda groups: np.pad(groups, (0, 160 - len(groups)))))
    for (name, order), bits in product({"sm80": 1, "sm90": 2}.items(), (4, 8)):
        layer = Dense(n=24, k=256, bits=bits, block=128, attributes={"weight_prepacked": order})
        yield f"int{bits}-{name}-zeros", Case(replace(layer, zeros=True, dtype=BF16), (2,))
        yield f"int{bits}-{name}-g_idx-float-zeros", Case(replace(layer, g_idx=True, float_zeros=True), (2,))


def dense_shapes():
    yield "no-rows", Case(Dense(), (0, 2, 0))
    yield "rank1", Case(Dense(), ((),))
    yield "rank3", Case(Dense(), ((2, 3), (3, 0), (1, 1)))
    yield "n1", Case(Dense(n=1), edit=edits.same_signs)
    yield "k1", Case(Dense(k=1, block=16))
    yield "one-block", Case(Dense(k=32, zeros=True))
    for name, dtype in TYPES.items():
        yield f"{name}-n37-k77", Case(Dense(n=37, k=77, dtype=dtype, zeros=True, bias=True))
    yield "level4-n37-k77", Case(Dense(n=37, k=77, dtype=F32, zeros=True), options=LEVEL4)
    yield "row-counts", Case(Dense(n=48, k=128), (2, 4, 7, 8, 9, 16, 17, 33, 63, 64, 65, 129))
    yield "many-rows", Case(Dense(n=24, k=64), (5000,))


def dense_numerics():
    yield "f16-largest-scales", Case(Dense(), edit=scale(scales=2e6, A=1e-3))
    yield "f16-subnormal-scales", Case(Dense(), edit=scale(scales=1e-4, A=1e3))
    # Every group counts alike in the result, although the scales are far apart. Only the first can be prescaled.
    for (name, dtype), bits, spread in product(TYPES.items(), (4, 8), (10, 200)):
        layer, weights = Dense(k=256, dtype=dtype, bits=bits), np.geomspace(1 / spread, spread, 8)
        edit = change(scales=lambda s, w=weights: s * w, A=lambda x, w=weights: x / w.repeat(32))
        yield f"{name}-int{bits}-groups-spread-{spread}", Case(layer, edit=edit)
    for name, dtype in (("f32", F32), ("bf16", BF16)):
        layer = Dense(dtype=dtype)
        yield f"{name}-graded-rows", Case(layer, edit=change(A=graded(1e20)))
        yield f"{name}-huge-scales", Case(layer, edit=scale(scales=1e15))
        yield f"{name}-tiny-scales", Case(layer, edit=scale(scales=1e-15))
    yield "level4-graded-rows", Case(Dense(dtype=F32), edit=change(A=graded(1e20)), options=LEVEL4)


def expert_formats():
    for name, dtype in TYPES.items():
        yield f"{name}-gpt-oss", Case(Experts(dtype=dtype, top_k=4, bias=True, attributes=GPT_OSS))
        yield f"{name}-int8", Case(Experts(dtype=dtype, bits=8, zeros=True))
        yield f"{name}-unquantized", Case(Experts(dtype=dtype, bits=None, bias=True, attributes=GPT_OSS))
        yield f"{name}-level4", Case(Experts(dtype=dtype, bias=True), options=LEVEL4)
    for block, bits, zeros in product((16, 64, 128, 256, None), (4, 8), (False, True)):
        layer = Experts(hidden=256, inter=256, experts=3, bits=bits, block=block, zeros=zeros)
        yield f"int{bits}-{f'block{block}' if block else 'per-channel'}{'-zeros' * zeros}", Case(layer, (1, 40))
    yield "block512", Case(Experts(hidden=512, inter=512, experts=2, block=512), (1, 20))
    column = change(fc1_scales=lambda s: s[..., None], fc2_scales=lambda s: s[..., None])
    yield "per-channel-3d-scales", Case(Experts(block=None), edit=column)
    yield "per-channel-level4", Case(Experts(block=None, zeros=True), edit=edits.central_zeros, options=LEVEL4)
    for name, dtype in HALF_TYPES.items():
        yield f"{name}-f32-scales", Case(Experts(dtype=dtype, scale_type=F32))
    for bits in (4, None):
        yield f"level1-{bits}-bits", Case(Experts(dtype=F32, bits=bits), (3,), options={"accuracy_level": "1"})
    unstated = Experts(hidden=128, inter=192, experts=3, attributes={"block_size": None})
    for name, changes in {
        "32": {},
        "64-int8-zeros": {"block": 64, "bits": 8, "zeros": True},
        "16-cuda-shape": {"block": 16, "cuda_shape": True},
        "128-whole-rows-in-fc1": {"block": 128, "inter": 256},
    }.items():
        yield f"unstated-block{name}", Case(replace(unstated, **changes), (3,))


def expert_widened_formats():
    """2 bits and FP4, with all that they can meet."""
    small, rows = Experts(hidden=96, inter=32, experts=3, bias=True), (1, 19)
    for kind, form in ({"int2": {"bits": 2}} | FP4).items():
        layer = replace(small, **form)
        for name, dtype in TYPES.items():
            yield f"{name}-{kind}", Case(replace(layer, dtype=dtype, attributes=GPT_OSS), rows)
        yield f"{kind}-level4", Case(layer, rows, options=LEVEL4)
        yield f"{kind}-halves", Case(replace(layer, activation="geglu", attributes={"swiglu_fusion": 2}), (3,))
        yield f"{kind}-fc3", Case(replace(layer, activation="silu", fc3=True), (3,))
        yield f"{kind}-relu2-router-weights", Case(replace(layer, activation="relu2", router_weights=True), (3,))
        yield f"{kind}-partial-blocks", Case(replace(layer, hidden=52, inter=36), rows)
        yield f"{kind}-fed-weights", Case(layer, (1, 2), fed_weights=True)
        yield f"{kind}-no-tokens", Case(layer, ((0, 2), (2, 1)))
    for block in (16, 64, None):
        layer = replace(small, hidden=192, inter=64, bits=2, block=block, zeros=True)
        yield f"int2-block{block or 0}-zeros", Case(layer, rows)
    yield "int2-unmarked", Case(replace(small, bits=2, attributes={"weights_prepacked": None}), (3,))


def narrow_formats_at_every_row_count():
    """The CPU has kernels of its own for these. The depth takes several slices, and the width leaves a panel over."""
    dense, experts = Dense(n=80, k=1100, dtype=F32), Experts(hidden=1088, inter=32, experts=1, top_k=1, dtype=F32)
    layers = {
        "int2": replace(dense, bits=2),
        "int2-block16-zeros": replace(dense, bits=2, block=16, zeros=True),
        "int2-float-zeros": replace(dense, bits=2, float_zeros=True),
        "int4-float-zeros": replace(dense, block=16, float_zeros=True),
        "int8-float-zeros": replace(dense, bits=8, block=128, float_zeros=True),
        "g_idx": replace(dense, g_idx=True),
    } | {kind: replace(experts, **form) for kind, form in FP4.items()}
    for name, layer in layers.items():
        yield f"rows-{name}", Case(layer, (1, 7, 41))
        yield f"rows-{name}-level4", Case(layer, (1, 7, 41), options=LEVEL4)


def fp4_layouts_and_scales():
    for kind, form in FP4.items():
        layer, rows = Experts(hidden=96, inter=32, experts=3, dtype=F32, **form), (6,)
        bare = dict.fromkeys(("block_size", "expert_weight_bits"))
        yield f"{kind}-default-attributes", Case(replace(layer, attributes=bare), rows)
        yield f"{kind}-marked-unpacked", Case(replace(layer, attributes={"weights_prepacked": 0}), rows)
        yield f"{kind}-raw-shape", Case(replace(layer, cuda_shape=False), rows)
        yield f"{kind}-square", Case(replace(layer, inter=96, activation="silu"), rows)
        yield f"{kind}-option-raw", Case(layer, rows, options={"weights_layout": "raw"})
        for layout in ("raw", "cuda"):
            marked = replace(layer, attributes={"weights_prepacked": 1})
            yield f"{kind}-prepacked-option-{layout}", Case(marked, rows, options={"weights_layout": layout})
        linear = replace(layer, activation="relu")
        yield f"{kind}-graded-global-scales", Case(linear, rows, change(fc1_global_scale=graded(1e12)))
        yield f"{kind}-blank-blocks", Case(replace(layer, cuda_shape=False), rows, edits.blank_blocks)
    small = Experts(hidden=64, inter=64, experts=2, dtype=F32, activation="identity")
    yield "nvfp4-prepacked", Case(replace(small, **NVFP4, attributes={"weights_prepacked": 1}), (3,))
    subnormal = scale(fc1_scales=2.0**-13, fc1_global_scale=2.0**13)
    yield "nvfp4-subnormal-scales", Case(replace(small, **NVFP4), (3,), subnormal)
    yield "mxfp4-faint-blocks", Case(replace(small, **MXFP4), (3,), edits.faint_blocks)
    for name, power in (("tiny", -120), ("huge", 110)):
        edit = scale(fc1_scales=2.0**power, fc1_global_scale=2.0**-power)
        yield f"mxfp4-{name}-scales", Case(replace(small, **MXFP4), (3,), edit)


def expert_layouts():
    unmarked = {"weights_prepacked": None}
    for bits, block in product((4, 8), (64, None)):
        yield f"sm80-int{bits}-block{block or 0}", Case(Experts(bits=bits, block=block, cuda_shape=True))
    yield "sm80-marked", Case(Experts(cuda_shape=True, attributes={"weights_prepacked": 1}))
    yield "sm80-marked-raw-shape", Case(Experts(attributes={"weights_prepacked": 1}))
    yield "sm80-halves", Case(Experts(cuda_shape=True, attributes={"swiglu_fusion": 2}))
    yield "raw-unmarked", Case(Experts(attributes=unmarked))
    yield "raw-square-fc1", Case(Experts(inter=64, attributes=unmarked))
    yield "sm80-square-fc1", Case(Experts(inter=64, cuda_shape=True))
    square = Experts(inter=128, activation="silu", attributes=unmarked)
    yield "square-f32-is-raw", Case(replace(square, dtype=F32))
    for layout in ("raw", "cuda"):
        yield f"square-option-{layout}", Case(square, options={"weights_layout": layout})
    yield "option-overrides-shape", Case(Experts(cuda_shape=True), options={"weights_layout": "raw"})


def expert_activations():
    for name, bits in (("int4", 4), ("unquantized", None)):
        layer = Experts(bits=bits, bias=True)
        for activation in ("relu", "relu2", "gelu", "silu", "identity", "geglu"):
            yield f"{name}-{activation}", Case(replace(layer, activation=activation), (1, 40))
        for activation in ("silu", "gelu", "swiglu"):
            yield f"{name}-{activation}-fc3", Case(replace(layer, activation=activation, fc3=True), (1, 40))
        for fusion in (0, 2):
            yield (
                f"{name}-fusion{fusion}",
                Case(replace(layer, attributes=GPT_OSS | {"swiglu_fusion": fusion}), (1, 40)),
            )
    late = GPT_OSS | {"activation_alpha": 0.5, "swiglu_limit_after_activation": 1}
    for name, form in ({"int4": {}, "unquantized": {"bits": None}} | FP4).items():
        layer = Experts(hidden=64, inter=96, experts=3, attributes=late, **form)
        yield f"{name}-limit-after-activation", Case(layer, (1, 19), scale(input=3))
    for fusion in (1, 2):
        layer = Experts(hidden=64, inter=96, experts=3, attributes={"activation_type": "silu", "swiglu_fusion": fusion})
        yield f"silu-fusion{fusion}", Case(layer, (3,))
    yield "fc3-zeros", Case(Experts(activation="silu", fc3=True, zeros=True))
    yield "halves-per-channel-zeros", Case(Experts(block=None, zeros=True, attributes={"swiglu_fusion": 2}))
    yield "limit-zero", Case(Experts(attributes=GPT_OSS | {"swiglu_limit": 0.0}))
    defaults = dict.fromkeys(
        ("k", "activation_type", "swiglu_fusion", "normalize_routing_weights", "expert_weight_bits")
    )
    yield "default-attributes", Case(Experts(activation="relu", attributes=defaults))
    for activation in ("swiglu", "geglu"):  # exp() of the gate overflows
        yield f"saturated-{activation}", Case(Experts(dtype=F32, activation=activation), edit=scale(input=300))


def expert_routing():
    small = Experts(hidden=64, inter=32, experts=11, top_k=3)
    plain = replace(small, attributes={"normalize_routing_weights": 0})
    for name, layer in (("normalized", small), ("unnormalized", plain)):
        yield name, Case(layer)
        yield f"{name}-router-weights", Case(replace(layer, router_weights=True))
        yield f"{name}-masked", Case(layer, edit=change(router_probs=edits.mostly_masked))
        yield f"{name}-large-logits", Case(layer, edit=scale(router_probs=200))
        nans = put((1, np.nan), (np.s_[4, 0], np.nan), (np.s_[6, -1], -np.nan))
        yield f"{name}-nan-logits", Case(layer, (8, 70), change(router_probs=nans))
    yield "ties", Case(small, edit=fill(router_probs=1))
    yield "ties-of-signed-zeros", Case(small, edit=change(router_probs=edits.signed_zeros))
    yield "ties-among-many", Case(replace(small, experts=100), edit=change(router_probs=np.round))
    mixer = replace(small, experts=16, top_k=2, attributes={"use_sparse_mixer": 1, "normalize_routing_weights": 0})
    yield "sparse-mixer", Case(mixer, edit=change(router_probs=edits.near_rivals))
    yield "all-to-one-expert", Case(replace(small, top_k=1), (1, 300), change(router_probs=edits.last_experts_win))
    yield "one-expert", Case(replace(small, experts=1, top_k=1))
    yield "every-expert", Case(replace(small, top_k=11))
    yield "top40", Case(replace(small, experts=48, top_k=40), (1, 30))
    for experts in (2, 31, 33, 64, 129, 256, 257):  # a GPU needs no routing launch up to 16 tokens and 256 experts
        layer = Experts(hidden=32, inter=32, experts=experts, top_k=min(8, experts - 1))
        yield f"few-tokens-experts{experts}", Case(layer, tuple(range(1, 18)), change(router_probs=np.round))
    yield "few-tokens-same-experts", Case(small, (8, 16), change(router_probs=edits.last_experts_win))
    for experts in (128, 257, 1100):
        yield f"experts{experts}", Case(Experts(hidden=32, inter=32, experts=experts, top_k=8), (1, 150))


def expert_shapes():
    yield "no-tokens", Case(Experts(), (0, 2, 0))
    yield "rank3", Case(Experts(), ((2, 3), (0, 4), (1, 1)))
    for name, dtype in TYPES.items():
        yield f"{name}-hidden50", Case(Experts(hidden=50, inter=38, dtype=dtype, block=None, zeros=True, bias=True))
        yield f"{name}-unquantized-hidden45", Case(Experts(hidden=45, inter=27, dtype=dtype, bits=None, bias=True))
    yield "token-counts", Case(Experts(hidden=64, inter=32), (2, 4, 8, 9, 16, 17, 32, 33, 129, 513))
    for name, bits in (("int4", 4), ("unquantized", None)):
        yield f"{name}-many-tokens", Case(Experts(hidden=32, inter=32, experts=9, top_k=3, bits=bits), (4500,))


def expert_numerics():
    for name, dtype in (("f32", F32), ("bf16", BF16)):
        layer = Experts(dtype=dtype, activation="relu")
        yield f"{name}-graded-rows", Case(layer, edit=change(input=graded(1e20)))
        yield f"{name}-huge-then-tiny-scales", Case(layer, edit=scale(fc1_scales=1e12, fc2_scales=1e-15))
        yield f"{name}-graded-experts", Case(layer, edit=change(fc1_scales=graded(1e12)))
        extreme = scale(fc1_experts_weights=1e-12, fc2_experts_weights=1e15)
        yield f"{name}-tiny-then-huge-weights", Case(replace(layer, bits=None), edit=extreme)
    mixed = Experts(activation="relu", scale_type=F32)
    yield "f16-with-tiny-f32-scales", Case(mixed, edit=scale(input=4e3, fc1_scales=1e-6, fc2_scales=1e3))
    yield "f16-with-huge-f32-scales", Case(mixed, edit=scale(input=1e-3, fc1_scales=5e6))


def every_operator():
    """Cases that read the same for all three operators."""
    layers = {
        "dense": Dense(n=40, k=72, bias=True),
        "experts": Experts(hidden=48, inter=80, block=16, bias=True, attributes=GPT_OSS),
        "unquantized": Experts(hidden=72, inter=40, bits=None, activation="relu"),
    }
    nans = put((1, np.nan), (np.s_[3, 0], np.nan), (np.s_[5, -1], np.nan))
    infinities = put((0, np.inf), (np.s_[1, 0], -np.inf))
    for (kind, base), (name, dtype) in product(layers.items(), TYPES.items()):
        layer = replace(base, dtype=dtype)
        yield f"{kind}-{name}-nan-rows", Case(layer, (7, 40), change(A=nans, input=nans))
        yield (
            f"{kind}-{name}-infinite-rows",
            Case(layer, (7,), change(A=infinities, input=infinities), unspecified_rows=2),
        )
        yield f"{kind}-{name}-unaligned", Case(layer, (1, 20), skew=1)
    for kind, layer in layers.items():
        yield f"{kind}-level4-nan-rows", Case(layer, (7, 40), change(A=nans, input=nans), LEVEL4)
        yield f"{kind}-zero-rows", Case(replace(layer, bias=False), edit=change(A=put((0, 0)), input=put((0, 0))))
        yield f"{kind}-fed-weights", Case(layer, (1, 1, 20), fed_weights=True)


def tile_edges():
    """Every compiled form of every GPU variant, where tiles end and pipelines wrap.

    Tiles have up to 256 rows and 256 channels. A pipeline holds up to 2048 of the depth, in steps of 64.
    """
    for (name, dtype), bits in product(HALF_TYPES.items(), (4, 8)):
        form, dense = f"{name}-int{bits}", Dense(dtype=dtype, bits=bits, bias=True)
        yield f"dense-{form}-shallow", Case(replace(dense, n=277, k=40, block=16), (1, 13, 261))
        yield f"dense-{form}-wide", Case(replace(dense, n=264, k=328, block=128, zeros=True), (7, 135))
        yield f"dense-{form}-deep", Case(replace(dense, n=20, k=4200), (1, 19))
        experts = Experts(experts=3, dtype=dtype, bits=bits, bias=True, attributes=GPT_OSS)
        yield f"experts-{form}-shallow", Case(replace(experts, hidden=272, inter=16, block=16, zeros=True), (1, 9, 220))
        yield f"experts-{form}-deep-fc1", Case(replace(experts, hidden=2208, inter=32), (1, 14))
        yield f"experts-{form}-deep-fc2", Case(replace(experts, hidden=24, inter=2200, block=None), (1, 14))
    for (name, dtype), gate in product(HALF_TYPES.items(), ("swiglu", "geglu")):
        form, experts = f"{name}-{gate}", Experts(experts=3, dtype=dtype, bits=None, activation=gate, bias=True)
        yield f"unquantized-{form}-shallow", Case(replace(experts, hidden=24, inter=140), (1, 9, 220))
        yield f"unquantized-{form}-wide", Case(replace(experts, hidden=264, inter=72), (30,))
        yield f"unquantized-{form}-deep", Case(replace(experts, hidden=1100, inter=20), (1, 14))


def _kernel_forms():
    """The changes to a layer, and the options, that reach each compiled form of a quantized variant."""
    for (name, dtype), bits in product(HALF_TYPES.items(), (4, 8)):
        yield f"{name}-int{bits}", {"dtype": dtype, "bits": bits}, {}
    for name, dtype in HALF_TYPES.items():
        yield f"{name}-level4", {"dtype": dtype}, LEVEL4


def tile_groups():
    """Each way in which scales and zero points meet the steps of the depth, with a last step that is cut short."""
    for form, changes, options in [*_kernel_forms(), ("f32-level4", {"dtype": F32}, LEVEL4)]:
        for block, zeros in product((32, 64, 128, 256), (False, True)):
            layer = Dense(n=77, k=600, block=block, zeros=zeros, bias=zeros, **changes)
            yield f"dense-{form}-block{block}{'-zeros' * zeros}", Case(layer, (1, 2, 41), options=options)
        for block, zeros, hidden, inter in ((32, True, 160, 96), (128, False, 256, 384), (None, True, 150, 74)):
            layer = Experts(hidden=hidden, inter=inter, experts=3, block=block, zeros=zeros, bias=True, **changes)
            edit = edits.central_zeros if options and not block else change()
            yield f"experts-{form}-block{block or 0}", Case(layer, (1, 2, 41), edit, options)


def tile_rows():
    """A Hopper tile multiplies only the rows that it holds, in steps of 16. Its blocks each take several tiles."""
    counts = [16 * step - (0, 1, 15)[step % 3] for step in range(1, 18)]
    for form, changes, options in _kernel_forms():
        for block in (32, 128):
            layer = Dense(n=24, k=192, block=block, **changes)
            yield f"dense-{form}-block{block}-every-height", Case(layer, (*counts, 530), options=options)
        layer = Experts(hidden=32, inter=32, experts=len(counts), top_k=1, **changes)
        dealt = change(router_probs=edits.dealt(counts))
        yield f"experts-{form}-every-height", Case(layer, (sum(counts),), dealt, options)
        layer = Experts(hidden=160, inter=32, experts=450, top_k=4, bias=True, **changes)
        yield f"experts-{form}-many-tiles", Case(layer, (250,), options=options)
    for name, dtype in HALF_TYPES.items():
        dense = Dense(dtype=dtype, bias=True)
        yield f"dense-{name}-level4-wide", Case(replace(dense, n=277, k=40), (1, 261), options=LEVEL4)
        yield f"dense-{name}-level4-deep", Case(replace(dense, n=20, k=4200), (1, 19), options=LEVEL4)


def one_token():
    """FC1 has more blocks than an H100 holds at once with the most splits, so the two GEMMs' variants differ."""
    for kind, form in ({"int4": {}} | FP4).items():
        yield kind, Case(Experts(hidden=608, inter=1728, experts=7, top_k=5, bias=True, **form), (1, 1))


def many_dense_tiles():
    """Three times as many of the largest tiles as an H100 has multiprocessors."""
    for name, options in (("level0", {}), ("level4", LEVEL4)):
        yield f"{name}-very-wide", Case(Dense(n=102_001, k=64, bias=True), (3,), options=options)
        yield f"{name}-very-tall", Case(Dense(n=24, k=32), (102_001,), options=options)
        yield f"{name}-wide-and-tall", Case(Dense(n=2900, k=192, block=64), (900,), options=options)


def level4_rows():
    """A row's int8 scale comes from its largest value, whatever that is."""
    nans = put((1, np.nan), (np.s_[3, 0], np.nan), (np.s_[5, -1], np.nan), (6, 0))
    infinities = put((0, np.inf), (np.s_[1, 0], -np.inf))
    for (kind, base), (name, dtype) in product({"dense": Dense(k=200), "experts": Experts()}.items(), TYPES.items()):
        layer, prefix = replace(base, dtype=dtype), f"{kind}-{name}-level4"
        yield f"{prefix}-nan-and-zero-rows", Case(layer, (7, 40), change(A=nans, input=nans), LEVEL4)
        infinite = change(A=infinities, input=infinities)
        yield f"{prefix}-infinite-rows", Case(layer, (7,), infinite, LEVEL4, unspecified_rows=2)
        yield f"{prefix}-unaligned", Case(layer, (20,), options=LEVEL4, skew=1)


def _named(groups):
    cases = {}
    for prefix, sources in groups.items():
        for source in sources:
            for suffix, case in source():
                name = prefix + suffix
                assert name not in cases, f"two cases are named {name}"
                cases[name] = replace(case, name=name)
    return cases


CASES = _named(
    {
        "dense-": [dense_formats, dense_widened_formats, dense_shapes, dense_numerics, many_dense_tiles],
        "experts-": [
            expert_formats,
            expert_widened_formats,
            expert_layouts,
            fp4_layouts_and_scales,
            expert_activations,
            expert_routing,
            expert_shapes,
            expert_numerics,
        ],
        "": [every_operator, level4_rows, narrow_formats_at_every_row_count],
        "tiles-": [tile_edges, tile_groups, tile_rows],
        "one-token-": [one_token],
    }
)
