"""The decoder's operators but attention: every form that the providers must take, and its answer in float64.

A case is a function that fills a `Net` with one node. Answers assume that the node is well formed.
"""

from functools import partial

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxruntime_ep_nibble.nodes.layers import random_bytes
from onnxruntime_ep_nibble.nodes.matrix import unpack

from .router_reference import group_router

BROADCASTS = [
    ((3, 37), (3, 37)),
    ((2, 3, 129), (129,)),
    ((1031,), ()),
    ((), (5, 3)),
    ((), ()),
    ((5, 1), (1, 7)),
    ((4, 1, 8), (3, 1)),
    ((2, 1, 3, 1, 2, 5), (3, 1, 2, 1, 5)),
    ((2, 1, 2, 1, 2, 1, 3), (2, 1, 2, 1, 2, 1)),
    ((2, 1, 3, 1, 2, 1, 2, 1, 3), (2, 1, 2, 1, 2, 1, 2, 1)),
    ((0, 7), (7,)),
    ((3, 1), (1, 0)),
]


def binary(net, kind, left, right, constant=False):
    return net.op(kind, net.input(*left), (net.weight if constant else net.input)(*right))


def sigmoid(net, shape):
    return net.op("Sigmoid", net.given(net.normal(*shape) * net.dtype.type(4)))


def extreme_sigmoid(net):
    return net.op("Sigmoid", net.given(np.array([-np.inf, -6e4, -100, -0.0, 100, 6e4, np.inf], net.dtype)))


def unary(net, kind, **attributes):
    sizes = np.geomspace(1e-4, 3 if kind == "Gelu" else 9, 343).astype(net.dtype)
    return net.op(kind, net.given([sizes, sizes if kind == "Log" else -sizes]), **attributes)


def far_from_zero(net, kind):
    return net.op(kind, net.given(np.array([-6e4, -100, -0.0, 100, 6e4, np.nan], net.dtype)))


def gated_add(net):
    halves = [net.given((net.rng.integers(-8, 8, (2, 3, width)) / 2).astype(net.dtype)) for width in (37, 37, 1)]
    return net.op("GatedAdd", *halves)


def clip(net, low, high):
    bounds = ["" if bound is None else net.constant(bound, net.dtype) for bound in (low, high)]
    return net.op("Clip", net.given(np.append(net.normal(37), net.dtype.type(np.nan))), *bounds)


def of_rows(net, kind, shape, **attributes):
    return net.op(kind, net.input(*shape), **attributes)


def unit_of_zeros(net):
    return net.op("LpNormalization", net.given(np.zeros((2, 8), net.dtype)))


def row_sum(net, shape, keepdims):
    return net.op("ReduceSum", net.given(abs(net.normal(*shape))), net.constant([-1]), keepdims=keepdims)


def declared(net, x, *shape):
    """`x`, with sizes that the graph states."""
    return net.op("Reshape", x, net.constant(shape))


def top(net, rows, width, count):
    x = net.given(net.rng.integers(-9, 9, (rows, width)).astype(net.dtype))  # With ties.
    return [net.op("TopK", declared(net, x, -1, width), net.constant([count]), more=["positions"]), "positions"]


def pick(net, kind, indices, index_type=np.int64):
    indices = np.array(indices, index_type)
    updates = [net.input(*indices.shape)] * (kind == "ScatterElements")
    return net.op(kind, net.input(3, 37), declared(net, net.given(indices), *indices.shape), *updates, axis=1)


def transpose(net, shape, **attributes):
    return net.op("Transpose", net.input(*shape), **attributes)


def concat(net, shapes, axis):
    return net.op("Concat", *(net.input(*shape) for shape in shapes), axis=axis)


def unsqueeze(net, shape, axes):
    return net.op("Unsqueeze", net.input(*shape), net.constant(axes))


def filling(net, shape):
    return net.op("ConstantOfShape", net.given(shape), value=numpy_helper.from_array(np.array([-1.5], net.dtype)))


def rotary(net, shape, columns, positions=(2, 5), **attributes):
    kind = "MRotaryEmbedding" if "mrope_section" in attributes else "RotaryEmbedding"
    tables = [net.weight(20, columns) for _ in range(2)]
    return net.op(kind, net.input(*shape), net.given(net.rng.integers(0, 15, positions)), *tables, **attributes)


def head_product(net, tokens, depth, width):
    x = declared(net, net.input(2, tokens, 3 * depth), 0, 0, 3, depth)
    return net.op("Einsum", x, net.weight(3, depth, width), equation="bshd, hdn -> bshn")


def cast(net, to, shape=(3, 37)):
    return net.op("Cast", net.input(*shape), to=to)


def norm(net, shape, size=1.0, epsilon=1e-5):
    x = net.given(net.normal(*shape) * net.dtype.type(size))
    return net.op("SimplifiedLayerNormalization", x, net.weight(shape[-1]), epsilon=epsilon, axis=-1)


def skip_norm(net, shape, skip=None, bias=False, total=True):
    inputs = [net.input(*shape), net.input(*skip or shape), *(net.weight(shape[-1]) for _ in range(1 + bias))]
    return net.skip_norm(*inputs) if total else net.op("SkipSimplifiedLayerNormalization", *inputs, epsilon=0.25)


def gather(net, shape, indices, axis=0, index_type=np.int64, constant_table=True):
    table, indices = (net.weight if constant_table else net.input)(*shape), np.array(indices, index_type)
    return net.op("Gather", table, net.given(indices) if constant_table else net.constant(indices), axis=axis)


def gather_quantized(net, width, bits, block, zeros=False, indices=((10, 0, 3), (-1, 3, -11)), index_type=np.int64):
    blocks = -(-width // block)
    inputs = [net.constant(random_bytes(net.rng, 11, width * bits // 8)), net.given(np.array(indices, index_type))]
    inputs.append(net.weight(11, blocks))
    if zeros:
        inputs.append(net.constant(random_bytes(net.rng, 11, -(-blocks * bits // 8))))
    return net.op("GatherBlockQuantized", *inputs, bits=bits, block_size=block, gather_axis=0, quantize_axis=1)


def matmul(net, shape, n):
    return net.op("MatMul", net.input(*shape), net.weight(shape[-1], n))


def reshape(net, shape, to, **attributes):
    return net.op("Reshape", net.input(*shape), net.constant(to, np.int64), **attributes)


def reshape_to_an_input(net):
    return net.op("Reshape", net.input(3, 8), net.given([4, -1]))


def split(net, shape, sizes=None, parts=None, **attributes):
    given = [] if sizes is None else [net.constant(sizes, np.int64)]
    more = [f"part{index}" for index in range(1, parts or len(sizes))]
    attributes |= {} if given else {"num_outputs": parts}
    return [net.op("Split", net.input(*shape), *given, more=more, **attributes), *more]


def shape_of(net, shape, **attributes):
    return net.op("Shape", net.input(*shape), **attributes)


def integers(net, *shape):
    return net.given(net.rng.integers(-1000, 1000, shape).astype(net.dtype))


def integer_binary(net, kind, left, right):
    return net.op(kind, integers(net, *left), integers(net, *right))


def integer_cast(net):
    to = TensorProto.INT32 if net.dtype == np.int64 else TensorProto.INT64
    return net.op("Cast", integers(net, 3, 5), to=to)


def integer_gather(net, shape, indices, axis):
    return net.op("Gather", integers(net, *shape), net.constant(indices, np.int64), axis=axis)


def integer_reshape(net):
    return net.op("Reshape", integers(net, 2, 6), net.constant([-1, 4], np.int64))


def integer_concat(net):
    return net.op("Concat", integers(net, 2, 3), integers(net, 2, 0), integers(net, 2, 1), axis=-1)


def integer_slice(net, start, end):
    return net.op("Slice", integers(net, 5), net.constant([start]), net.constant([end]))


def reduce_sum(net, shape, axes=None, **attributes):
    given = [] if axes is None else [net.constant(axes, np.int64)]
    return net.op("ReduceSum", integers(net, *shape), *given, **attributes)


def sums_past_the_range(net):
    limits = np.iinfo(net.dtype)
    rows = np.array([[limits.max, 5], [limits.min, -5], [7, -9]], net.dtype)
    return net.op("ReduceSum", net.given(rows), net.constant([1], np.int64))


def _case(function, *arguments, **settings):
    words = [function.__name__, *map(str, arguments)]
    words += [f"{key}={getattr(value, '__name__', value)}" for key, value in settings.items()]
    return "-".join(words).replace(" ", ""), partial(_fill, function, arguments, settings)


def _fill(function, arguments, settings, net):
    outputs = function(net, *arguments, **settings)
    return net.returning(*([outputs] if isinstance(outputs, str) else outputs))


FLOATS = dict(
    [
        *(_case(binary, "Sub", *shapes) for shapes in BROADCASTS),
        *(_case(binary, kind, *shapes) for kind in ("Add", "Mul") for shapes in BROADCASTS[:7:3]),
        *(_case(binary, kind, (3, 37), right, constant=True) for kind in ("Add", "Mul") for right in [(37,), ()]),
        *(_case(sigmoid, shape) for shape in [(3, 343), (), (2, 0)]),
        _case(extreme_sigmoid),
        _case(binary, "Div", (2, 3, 129), (129,)),
        *(_case(unary, kind) for kind in ("Neg", "Reciprocal", "Exp", "Log", "Relu", "Softplus", "Tanh")),
        _case(unary, "Gelu", approximate="tanh"),
        *(_case(far_from_zero, kind) for kind in ("Softplus", "Tanh")),
        _case(gated_add),
        *(_case(clip, *bounds) for bounds in [(-0.5, 1), (None, 0.25), (0.25, None)]),
        *(_case(of_rows, "Softmax", shape) for shape in [(2, 3, 64), (5, 37), (1, 5000), (0, 8)]),
        *(_case(of_rows, "LpNormalization", shape, p=2) for shape in [(2, 3, 2, 128), (5, 37)]),
        _case(unit_of_zeros),
        *(_case(row_sum, *arguments) for arguments in [((2, 3, 37), 1), ((5, 1100), 0), ((3, 0), 1)]),
        *(_case(top, *sizes) for sizes in [(3, 64, 6), (2, 37, 37)]),
        _case(pick, "GatherElements", [[0, 36, -1], [5, 5, -37]]),
        _case(pick, "GatherElements", [[3], [2], [1]], index_type=np.int32),
        _case(pick, "ScatterElements", [[0, 36, -2], [5, 6, -37]]),
        *(_case(transpose, shape, perm=[0, 2, 1]) for shape in [(2, 19, 37), (1, 1, 37), (2, 0, 3)]),
        _case(transpose, (2, 3, 2, 3, 2, 3, 2)),
        _case(concat, [(2, 3, 16), (2, 3, 0), (2, 3, 37)], -1),
        _case(concat, [(2, 3, 5), (2, 1, 5)], 1),
        _case(unsqueeze, (2, 3), [-1, 1]),
        *(_case(filling, shape) for shape in [[3, 37], [1], [2, 0]]),
        _case(rotary, (2, 5, 96), 16),
        _case(rotary, (2, 5, 96), 8, num_heads=2, rotary_embedding_dim=16, interleaved=1),
        _case(rotary, (2, 3, 5, 32), 16, positions=(1,)),
        *(
            _case(
                rotary,
                (2, 5, 96),
                8,
                (3, 2, 5),
                num_heads=2,
                rotary_embedding_dim=16,
                mrope_section=[3, 3, 2],
                mrope_layout=layout,
            )
            for layout in (0, 1)
        ),
        *(_case(head_product, *sizes) for sizes in [(1, 192, 128), (3, 300, 70), (21, 37, 65), (0, 8, 8)]),
        *(_case(cast, to) for to in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)),
        _case(cast, TensorProto.FLOAT16, (0, 3)),
        *(_case(norm, shape) for shape in [(2, 3, 128), (5, 37), (3, 2), (2, 2880), (1, 9001), (2, 2, 3, 8), (0, 16)]),
        _case(norm, (3, 64), size=3000),  # The squares pass f16's range.
        _case(norm, (3, 64), size=0.01, epsilon=1e-3),
        *(_case(skip_norm, shape) for shape in [(2, 3, 128), (5, 37), (1, 2, 2880), (1, 1, 9001), (2, 0, 16)]),
        _case(skip_norm, (2, 3, 40), bias=True),
        _case(skip_norm, (2, 3, 40), total=False),
        *(_case(skip_norm, (2, 3, 40), skip=skip) for skip in [(1, 3, 40), (3, 40)]),
        _case(gather, (11, 64), [[10, 0, 3], [3, -1, -11]]),
        _case(gather, (11, 37), [4, 4, -2], index_type=np.int32),
        _case(gather, (11,), 7),
        _case(gather, (11, 8), [[], []]),
        _case(gather, (3, 5, 7), [[4], [-5]], axis=-2),
        _case(gather, (2, 5, 37), [-1], axis=1, constant_table=False),
        _case(gather, (2, 3, 5), 3, axis=2, constant_table=False),
        _case(gather, (0, 5, 4), [1], axis=1, constant_table=False),
        *(_case(gather_quantized, 96, bits, 32, zeros=zeros) for bits in (2, 4, 8) for zeros in (False, True)),
        _case(gather_quantized, 74, 4, 16, zeros=True, index_type=np.int32),
        _case(gather_quantized, 256, 4, 128, indices=5),
        _case(gather_quantized, 64, 4, 32, indices=[[], []]),
        _case(gather_quantized, 64, 4, 32, indices=[3, 11, -12, 1 << 32, -1]),
        *(_case(matmul, *sizes) for sizes in [((2, 3, 128), 32), ((5, 37), 7), ((70, 64), 6), ((40,), 9), ((0, 8), 3)]),
        *(_case(reshape, (2, 3, 10), to) for to in ([-1, 10], [0, 0, 2, 5], [60], [0, -1])),
        _case(reshape, (1, 1), []),
        _case(reshape_to_an_input),
        _case(reshape, (2, 0, 6), [-1, 6]),
        _case(reshape, (2, 0), [0, 5], allowzero=1),
        _case(split, (2, 3, 85), [64, 0, 5, 16], axis=-1),
        _case(split, (2, 7, 3), parts=3, axis=1),
        _case(split, (4, 9), parts=2),
        _case(split, (0, 6), [2, 4], axis=1),
        _case(shape_of, (2, 0, 5)),
        _case(shape_of, (2, 3, 5, 7), start=1, end=-1),
        _case(shape_of, (2, 3), start=-9, end=9),
    ]
)
INTEGERS = dict(
    [
        *(_case(integer_binary, "Sub", *shapes) for shapes in BROADCASTS),
        *(_case(integer_binary, kind, (4, 1, 8), (3, 1)) for kind in ("Add", "Mul")),
        _case(integer_cast),
        _case(integer_gather, (4,), 1, 0),
        _case(integer_gather, (2, 5, 3), [[-1, 0]], 1),
        _case(integer_reshape),
        _case(integer_concat),
        *(_case(integer_slice, *bounds) for bounds in [(0, -1), (-2, 99), (3, 1)]),
        _case(reduce_sum, (3, 37), [1], keepdims=0),
        _case(reduce_sum, (2, 3, 5), [-1, 0]),
        _case(reduce_sum, (2, 3, 5), keepdims=0),
        _case(reduce_sum, (2, 3), [], noop_with_empty_axes=1),
        _case(reduce_sum, (3, 0), [1], keepdims=0),
        _case(sums_past_the_range),
    ]
)


def is_float(dtype):
    return dtype.kind not in "iub"


def _norm(x, gain, epsilon=1e-5, axis=-1, stash_type=1):
    axes = tuple(range(axis % x.ndim, x.ndim))
    return x / np.sqrt(np.mean(x**2, axes, keepdims=True) + epsilon) * gain


def _skip_norm(x, skip, gain, bias=None, epsilon=1e-12):
    total = x + skip + (0 if bias is None else bias)
    return _norm(total, gain, epsilon), None, None, total


def _gather_quantized(data, indices, scales, zeros=None, *, bits=4, block_size=128, gather_axis=0, quantize_axis=1):
    codes = unpack(data, bits).astype(float)
    block = np.arange(codes.shape[-1]) // block_size
    codes -= 2 ** (bits - 1) if zeros is None else unpack(zeros, bits)[..., block]
    entries = len(codes)
    is_inside = (-entries <= indices) & (indices < entries)
    return np.take(codes * scales[..., block], indices % entries, gather_axis) * is_inside[..., None]


def _reshape(x, shape, allowzero=0):
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _split(x, sizes=None, axis=0, num_outputs=None):
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if sizes is None else sizes
    return tuple(np.split(x, np.cumsum(sizes)[:-1], axis))


def _reduce_sum(x, axes=(), keepdims=1, noop_with_empty_axes=0):
    summed = tuple(axes) if len(axes) or noop_with_empty_axes else None
    if is_float(x.dtype):
        return x.sum(summed, keepdims=bool(keepdims))
    exact = np.array(x.astype(object).sum(summed, keepdims=bool(keepdims)), object)
    return np.array(np.clip(exact, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max), x.dtype)


def _softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _top(x, count):
    positions = np.argsort(-x, kind="stable")[..., : count[0]]
    return np.take_along_axis(x, positions, -1), positions


def _scatter(data, indices, updates, axis):
    data = data.copy()
    np.put_along_axis(data[: len(indices)], indices, updates, axis)
    return data


def _rotary(x, positions, cosines, sines, num_heads=0, rotary_embedding_dim=0, interleaved=0, **sections):
    pairs = rotary_embedding_dim // 2 or cosines.shape[1]
    heads = x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads or x.shape[2] // (2 * pairs), -1)
    if positions.ndim == 1:
        positions = positions + np.arange(heads.shape[1])[None]
    stream = np.repeat(range(3), sections.get("mrope_section", [pairs, 0, 0]))
    if sections.get("mrope_layout"):
        stream[:] = 0
        for other in (1, 2):
            stream[other : 3 * sections["mrope_section"][other] : 3] = other
    rows = np.moveaxis(positions.reshape(-1, *positions.shape[-2:])[stream], 0, -1)[:, :, None]
    first, second = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]) if interleaved else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    turned = (heads[..., first] + 1j * heads[..., second]) * (cosines + 1j * sines)[rows, np.arange(pairs)]
    heads = heads.copy()
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.swapaxes(1, 2) if x.ndim == 4 else heads.reshape(x.shape)


ANSWERS = {
    "Div": np.divide,
    "MoEGroupRouter": group_router,
    "GatedAdd": lambda x, y, gate: x + y * gate,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Log": np.log,
    "Relu": lambda x: np.maximum(x, 0),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tanh": np.tanh,
    "Gelu": lambda x, approximate: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "Softmax": _softmax,
    "LpNormalization": lambda x, p=2: np.nan_to_num(x / np.linalg.norm(x, p, -1, keepdims=True)),
    "TopK": _top,
    "GatherElements": lambda data, indices, axis: np.take_along_axis(data[: len(indices)], indices, axis),
    "ScatterElements": _scatter,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Slice": lambda x, start, end: x[start[0] : end[0]],
    "ConstantOfShape": lambda shape, value: np.full(shape, numpy_helper.to_array(value)[0], float),
    "RotaryEmbedding": _rotary,
    "MRotaryEmbedding": _rotary,
    "Einsum": lambda *factors, equation: np.einsum(equation.decode(), *factors),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "MatMul": np.matmul,
    "SimplifiedLayerNormalization": _norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "GatherBlockQuantized": _gather_quantized,
    "Reshape": _reshape,
    "Split": _split,
    "Cast": lambda x, to: x,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "ReduceSum": _reduce_sum,
    # Never ours.
    "Abs": np.abs,
    "Atan": np.arctan,
}
