"""Products with weights that come from a `DequantizeLinear`, and their answers in float64."""

import math

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import onnx_type
from onnxruntime_ep_nibble.nodes.layers import F32
from onnxruntime_ep_nibble.nodes.reference import tolerance

from .checks import assert_close

INT4, UINT4, INT2, UINT2 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2


class Products:
    """Tensors go by name, and a node is named after its output. `values` has each tensor's exact value."""

    def __init__(self, dtype=F32, opset=21):
        self.dtype, self.opset, self.rng = dtype, opset, np.random.default_rng(0)
        self.graph, self.values, self.feeds = onnx.GraphProto(name="products"), {}, {}

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.rng.standard_normal(shape).astype(self.dtype)
        self.values[name] = self.feeds[name].astype(np.float64)
        self.graph.input.append(helper.make_tensor_value_info(name, onnx_type(self.dtype), shape))
        return name

    def constant(self, values):
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        self.values[name] = np.asarray(values).astype(np.float64)
        return name

    def row(self, *shape):
        return self.constant(self.rng.standard_normal(shape).astype(self.dtype))

    def op(self, kind, inputs, answer, **attributes):
        name = f"{kind}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        self.values[name] = answer(*(self.values[each] for each in inputs))
        return name

    def weights(self, shape, codes=INT4, zeros=False, axis=0, block=32, scale_type=None):
        """A `block` of 0 is per axis, and no `axis` per tensor. `zeros` is True for random ones, or their one value."""
        limits, sizes = ml_dtypes.iinfo(codes), [] if axis is None else [shape[axis]]
        if block:
            sizes = list(shape)
            sizes[axis] = math.ceil(shape[axis] / block)

        def random(shape):
            return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape)).astype(codes)

        def spread(values):
            if block:
                return values.repeat(block, axis).take(range(shape[axis]), axis)
            return values if axis is None else values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))

        scales = np.asarray(self.rng.uniform(0.1, 0.3, sizes) / limits.max).astype(scale_type or self.dtype)
        points = [] if zeros is False else [random(sizes) if zeros is True else np.full(sizes, zeros, codes)]
        inputs = [self.constant(each) for each in (random(shape), scales, *points)]
        attributes = {} if axis is None else {"axis": axis} | ({"block_size": block} if block else {})
        return self.op(
            "DequantizeLinear",
            inputs,
            lambda q, s, z=None: (q - (0 if z is None else spread(z))) * spread(s),
            **attributes,
        )

    def transposed(self, x):
        return self.op("Transpose", [x], np.transpose, perm=[1, 0])

    def reshaped(self, x, *shape):
        return self.op("Reshape", [x, self.constant(np.array(shape))], lambda values, _: values.reshape(shape))

    def cast(self, x):
        return self.op("Cast", [x], np.asarray, to=onnx_type(self.dtype))

    def times(self, weights, x=None):
        return self.op("MatMul", [x or self.input(2, 3, len(self.values[weights])), weights], np.matmul)

    def gemm(self, *inputs, **attributes):
        def answer(a, b, c=0):
            return attributes.get("alpha", 1) * a @ (b.T if attributes.get("transB") else b) + c

        return self.op("Gemm", inputs, answer, **attributes)

    def returning(self, *names):
        self.graph.output.extend(helper.make_tensor_value_info(name, onnx_type(self.dtype), None) for name in names)
        return self

    def model(self):
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def open(self, target, options=None, config=None, **settings):
        config = {"session.record_ep_graph_assignment_info": "1"} | (config or {})
        return target.session(self.model(), options, config=config, fallback=True, **settings)

    def run(self, target, session):
        inputs = {name: Buffer.holding(target, x) for name, x in self.feeds.items()}
        outputs = {y.name: Buffer(target, self.dtype, self.values[y.name].shape) for y in self.graph.output}
        binding = bind(session, inputs, outputs)
        for _ in range(3):  # A GPU may record the second run, and replay it.
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        return {name: output.read() for name, output in outputs.items()}

    def check(self, target, options=None, config=None, bound=None, **settings):
        """Returns the types of the nodes that were left to ONNX Runtime, whose kernels then keep f32's precision."""
        session = self.open(
            target, options, {"session.qdq_matmulnbits_accuracy_level": "1"} | (config or {}), **settings
        )
        for name, found in self.run(target, session).items():
            rows = (-1, found.shape[-1])
            limit = bound or tolerance(self.dtype, on_gpu=target.on_gpu)
            assert_close(found.reshape(rows), self.values[name].reshape(rows), limit, name)
        return sorted(nodes_elsewhere(session).elements())


def as_dequantized(graph, transposes=False):
    """Rewrites each `MatMulNBits` as Olive's pass does: with unsigned codes, and so always with zero points."""
    tensors, nodes = {tensor.name: tensor for tensor in graph.initializer}, []

    def read(name, rows, bits=None):
        values = numpy_helper.to_array(tensors[name]).reshape(rows, -1)
        return np.stack([values & 15, values >> 4], -1).reshape(rows, -1) if bits == 4 else values

    for node in graph.node:
        if node.op_type != "MatMulNBits":
            nodes.append(node)
            continue
        n, k, bits, block = (helper.get_node_attr_value(node, key) for key in ("N", "K", "bits", "block_size"))
        x, codes, scales, zeros, _, bias = [*node.input, "", "", ""][:6]
        scales, kind = read(scales, n), UINT4 if bits == 4 else np.uint8
        zeros = read(zeros, n, bits)[:, : scales.shape[1]] if zeros else np.full(scales.shape, 2 ** (bits - 1))
        parts = {"q": read(codes, n, bits)[:, :k].astype(kind), "s": scales, "z": zeros.astype(kind)}
        names = [f"{node.name}.{part}" for part in parts]
        for name, values in zip(names, parts.values(), strict=True):
            graph.initializer.append(numpy_helper.from_array(values if transposes else values.T.copy(), name))
        steps = [("DequantizeLinear", lambda _, names=names: names, {"axis": int(transposes), "block_size": block})]
        steps += [("Transpose", lambda w: [w], {"perm": [1, 0]})] * transposes
        steps += [("MatMul", lambda w, x=x: [x, w], {})] + [("Add", lambda y, bias=bias: [y, bias], {})] * bool(bias)
        last = None
        for op, inputs, attributes in steps:
            name = node.name if op == "MatMul" else f"{node.name}/{op}"
            nodes.append(helper.make_node(op, inputs(last), [last := f"{name}/out"], name, **attributes))
        nodes[-1].output[0] = node.output[0]
    del graph.node[:]
    graph.node.extend(nodes)
