"""Builds a small graph together with its inputs, runs it on a target, and judges every output."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, Dense
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import assert_close
from .cases import is_float
from .reference import answers

on_providers = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
each_float = pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
_MICROSOFT = (
    "SkipSimplifiedLayerNormalization",
    "GatherBlockQuantized",
    "GatedAdd",
    "MoEGroupRouter",
    "RotaryEmbedding",
    "MRotaryEmbedding",
)
_BF16_OPSETS = {"Softplus": 22, "LpNormalization": 22, "TopK": 24, "Einsum": 28}
_SUMS = ("MatMul", "MatMulNBits", "QMoE", "MoE", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
_SUMS += ("Einsum", "RotaryEmbedding", "MRotaryEmbedding")


class Net:
    """Tensors go by name. A node is named after its first output, as in `Add3`. No size of an input is declared."""

    def __init__(self, dtype=F32):
        self.dtype, self.rng = dtype, np.random.default_rng(0)
        self.feeds, self.outputs, self._graph = {}, [], Graph()

    def normal(self, *shape):
        return np.asarray(self.rng.standard_normal(shape)).astype(self.dtype)

    def given(self, values):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(values)
        self._graph.input(name, self.feeds[name], fixed_axes=0)
        return name

    def input(self, *shape):
        return self.given(self.normal(*shape))

    def constant(self, values, dtype=None):
        name = f"c{len(self._graph.proto.initializer)}"
        self._graph.proto.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weight(self, *shape):
        return self.constant(self.normal(*shape))

    def op(self, kind, *inputs, more=(), **attributes):
        name, domain = f"{kind}{len(self._graph.proto.node)}", "com.microsoft" * (kind in _MICROSOFT)
        self._graph.proto.node.append(helper.make_node(kind, inputs, [name, *more], name, domain=domain, **attributes))
        return name

    def skip_norm(self, *inputs):
        """The normalized sum, and the sum."""
        total = f"sum{len(self._graph.proto.node)}"
        return self.op("SkipSimplifiedLayerNormalization", *inputs, more=("", "", total), epsilon=1e-5), total

    def layer(self, layer, *inputs):
        """A `Dense` or an `Experts`."""
        node = layer.node(self.rng)
        name = f"{node.op}{len(self._graph.proto.node)}"
        self._graph.add(name, node, dict(zip(layer.feeds(self.rng, 1), inputs, strict=True)), name)
        return name

    def dense(self, x, n, k, **settings):
        return self.layer(Dense(n=n, k=k, dtype=self.dtype, **settings), x)

    def returning(self, *names):
        self.outputs = list(names)
        expected = self.expected(self.feeds)
        for name in names:
            self._graph.output(name, expected[name][0])
        return self

    @property
    def proto(self):
        return self._graph.proto

    def model(self):
        model = onnx.load_from_string(self._graph.model())
        if self.dtype == BF16:
            model.opset_import[0].version = max(_BF16_OPSETS.get(node.op_type, 21) for node in self.proto.node)
        return model.SerializeToString()

    def like_feeds(self):
        """New floats in the same shapes."""
        return {
            name: self.normal(*x.shape).astype(x.dtype) if is_float(x.dtype) else x for name, x in self.feeds.items()
        }

    def expected(self, feeds):
        """Each output's type and exact value. Tensors between nodes are rounded to their types."""
        values, exact = feeds | {each.name: numpy_helper.to_array(each) for each in self.proto.initializer}, {}
        for node in self.proto.node:
            dtype, results = answers(node, values)
            for name, result in zip(node.output, results, strict=False):
                if name:
                    dtype = np.dtype(np.int64) if node.op_type == "TopK" and name != node.name else dtype
                    with np.errstate(all="ignore"):
                        exact[name], values[name] = (dtype, np.asarray(result)), np.asarray(result).astype(dtype)
        return {name: exact[name] for name in self.outputs}

    def judge(self, target, feeds, found):
        """Integers are exact, and a lone node that sums nothing is right to its rounding, element by element."""
        kinds = [node.op_type for node in self.proto.node]
        for name, (dtype, expected) in self.expected(feeds).items():
            got = found[name]
            assert (got.dtype, got.shape) == (dtype, expected.shape), f"{name} is {got.dtype}{got.shape}"
            if not is_float(dtype):
                np.testing.assert_array_equal(got, expected.astype(dtype), name)
            elif len(kinds) == 1 and kinds[0] not in _SUMS:
                limits = ml_dtypes.finfo(dtype)
                # Half a unit in the last place, after f32 arithmetic with a fast exponential.
                relative = float(limits.eps) / 2 + 2e-6
                absolute = 2e-7 if kinds in (["Sigmoid"], ["Gelu"]) else float(limits.smallest_subnormal)
                np.testing.assert_allclose(got.astype(np.float64), expected, relative, absolute, err_msg=name)
            elif expected.size:
                multiplies = target.on_gpu and any(not kind.endswith("Normalization") for kind in {*kinds} & {*_SUMS})
                rows = (-1, expected.shape[-1] if expected.ndim else 1)
                assert_close(got.reshape(rows), expected.reshape(rows), tolerance(dtype, on_gpu=multiplies), name)


class Bound:
    """A net's tensors in the target's memory, at addresses that stay."""

    def __init__(self, target, session, net, feeds=None, skew=0):
        self._target, self._session, self._net, self._feeds = target, session, net, feeds or net.feeds
        self._inputs = {name: Buffer(target, x.dtype, x.shape, x, skew) for name, x in self._feeds.items()}
        expected = net.expected(self._feeds)
        self._outputs = {name: Buffer(target, dtype, x.shape, skew=skew) for name, (dtype, x) in expected.items()}
        self._binding = bind(session, self._inputs, self._outputs)

    def write(self, feeds):
        self._feeds = feeds
        for name, buffer in self._inputs.items():
            buffer.write(feeds[name])
            buffer.bind(self._binding, "bind_input", name)  # A binding may hold a copy on the host.

    def run(self, options=None):
        for buffer in self._outputs.values():
            buffer.write(None)
        self._session.run_with_iobinding(self._binding, options)
        self._binding.synchronize_outputs()
        return {name: buffer.read() for name, buffer in self._outputs.items()}

    def check(self, options=None):
        found = self.run(options)
        self._net.judge(self._target, self._feeds, found)
        for name, buffer in self._inputs.items():
            assert buffer.read().tobytes() == self._feeds[name].tobytes(), f"the run changed its input {name}"
        return found


def open_net(target, net, elsewhere=(), log_level=4, **options):
    """`elsewhere` lists the types of exactly those nodes that must be left to ONNX Runtime's CPU provider."""
    config = {"session.record_ep_graph_assignment_info": "1"}
    options = {key: str(value) for key, value in options.items()}
    session = target.session(net.model(), options, config=config, log_level=log_level, fallback=True)
    left = sorted(nodes_elsewhere(session).elements())
    assert target.route == "ort" or left == sorted(elsewhere), f"left to the CPU provider: {left}"
    return session


def check(target, net, elsewhere=(), skews=(0, 1), **options):
    session = open_net(target, net, elsewhere, **options)
    for skew in skews:
        Bound(target, session, net, skew=skew).check()


def verbose():
    options = ort.RunOptions()
    options.log_severity_level = VERBOSE
    return options


def launches(text):
    """From a verbose log: for each run of a region, its launches, and whether they were direct or a CUDA graph's."""
    return [(int(count), how) for count, how in re.findall(r"launches=(\d+)\W+(direct|recorded|replayed)", text)]


def check_logged(target, net, elsewhere=(), **options):
    """The verbose log of a load and one right run."""
    with captured_log() as log:
        Bound(target, open_net(target, net, elsewhere, VERBOSE, **options), net).check(verbose())
    return log.text
