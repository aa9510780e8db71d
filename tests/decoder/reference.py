"""Float64 answers for the decoder's operators but attention. Nodes are assumed to be well formed."""

import numpy as np
from onnx import helper

from onnxruntime_ep_nibble.nodes.matrix import unpack
from onnxruntime_ep_nibble.nodes.reference import INPUT_NAMES, Node, evaluate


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


_FUNCTIONS = {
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
    "Neg": np.negative,
    "Tanh": np.tanh,
}


def answers(node, values):
    """The type of the node's outputs, and their values before they are rounded to it."""
    inputs = [values[name] if name else None for name in node.input]
    if node.op_type in INPUT_NAMES:
        return inputs[0].dtype, [evaluate(Node.from_onnx(node, values))]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    widened = [x.astype(np.float64) if x is not None and is_float(x.dtype) else x for x in inputs]
    with np.errstate(all="ignore"):
        found = _FUNCTIONS[node.op_type](*widened, **attributes)
    if node.op_type == "Cast":
        dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
    else:
        dtype = np.int64 if node.op_type == "Shape" else inputs[2 * (node.op_type == "GatherBlockQuantized")].dtype
    return np.dtype(dtype), list(found) if isinstance(found, tuple) else [found]
