"""Graphs of the recurrent operators, whose states may be updated in place."""

import numpy as np
from onnx import helper, numpy_helper

from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.layers import F32
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import assert_close
from .net import Bound, Net, open_net
from .recurrent_reference import ANSWERS
from .reference import answers

BATCH = 2


class RecurrentNet(Net):
    """Inputs declare all sizes but those of the batch and the tokens."""

    def __init__(self, dtype=F32):
        super().__init__(dtype)
        self.pasts = {}  # by the names of their presents

    def given(self, values, fixed_axes=None):
        name = f"x{len(self.feeds)}"
        values = self.feeds[name] = np.asarray(values)
        self._graph.input(name, values, fixed_axes=max(values.ndim - 2, 1) if fixed_axes is None else fixed_axes)
        return name

    def lead(self, tokens):
        """The axes before those of a token."""
        return BATCH, tokens

    def state(self, batch, *shape, dtype=None, fixed_axes=None):
        return self.given(self.rng.standard_normal((batch, *shape)).astype(dtype or self.dtype), fixed_axes)

    def op(self, kind, *inputs, **more):
        name = super().op(kind, *inputs, **more)
        if kind in ANSWERS:
            self.proto.node[-1].domain = "com.microsoft"
        return name

    def stateful(self, kind, past, *inputs, **attributes):
        """The output and the present state. `past` is among the inputs, or is empty."""
        present = f"present{len(self.proto.node)}"
        if past:
            self.pasts[present] = past
        return self.op(kind, *inputs, more=[present], **attributes), present

    def expected(self, feeds):
        values, exact = feeds | {each.name: numpy_helper.to_array(each) for each in self.proto.initializer}, {}
        for node in self.proto.node:
            dtypes, results = self._answers(node, values)
            for name, dtype, result in zip(node.output, dtypes, results, strict=False):
                exact[name], values[name] = (dtype, np.asarray(result)), np.asarray(result).astype(dtype)
        return {name: exact[name] for name in self.outputs}

    def _answers(self, node, values):
        if node.op_type not in ANSWERS:
            dtype, results = answers(node, values)
            return [dtype] * len(results), results
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        inputs = [values[name].astype(np.float64) if name else None for name in node.input]
        past = values.get(self.pasts.get(node.output[-1]), values[node.input[0]])
        dtypes = [values[node.input[0]].dtype, F32 if node.op_type == "GatedDeltaNet" else past.dtype]
        return dtypes, self._evaluate(node, inputs, attributes, values)

    def _evaluate(self, node, inputs, attributes, _):
        return ANSWERS[node.op_type](*inputs, **attributes)

    def judge(self, target, feeds, found):
        """A row is all that a token, or a state's head, has. A GPU multiplies only in a recurrence."""
        kinds = {node.op_type for node in self.proto.node}
        multiplies = target.on_gpu and bool(kinds & {"GatedDeltaNet", "LinearAttention", "MatMulNBits"})
        for name, (dtype, expected) in self.expected(feeds).items():
            got = found[name]
            assert (got.dtype, got.shape) == (dtype, expected.shape), f"{name} is {got.dtype}{got.shape}"
            # A state in f32 has the precision of what a lone node makes it from.
            precision = dtype if len(kinds) == 1 and dtype != F32 else self.dtype
            if expected.size:
                lead = 2 if name in self.pasts else len(self.lead(0))
                rows = (-1, np.prod(expected.shape[min(lead, expected.ndim - 1) :]))
                assert_close(got.reshape(rows), expected.reshape(rows), tolerance(precision, on_gpu=multiplies), name)


def check(target, net, runs=1, **options):
    """With states apart, then off their alignment, then in place, where each run goes on from the last one's."""
    session = open_net(target, net, **options)
    for skew in (0, 1):
        Bound(target, session, net, skew=skew).check()
    feeds = net.feeds
    inputs = {name: Buffer.holding(target, x) for name, x in feeds.items()}
    outputs = {name: Buffer(target, dtype, x.shape) for name, (dtype, x) in net.expected(feeds).items()}
    shared = {present: past for present, past in net.pasts.items() if present in outputs and past in inputs}
    outputs |= {present: inputs[past] for present, past in shared.items()}
    binding = bind(session, inputs, outputs)
    for _ in range(runs if shared else 0):
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        found = {name: buffer.read() for name, buffer in outputs.items()}
        net.judge(target, feeds, found)
        feeds = feeds | {past: found[present] for present, past in shared.items()}


def convolve(net, x, batch, channels, taps=4, last=1, bias=True, past=True, **attributes):
    """`channels` are a shape."""
    count = int(np.prod(channels))
    state = net.state(*((batch, taps - 1, *channels) if last else (batch, count, taps - 1))) if past else ""
    weights = net.constant(net.normal(count, 1, taps) / net.dtype.type(2)), net.weight(count) if bias else ""
    return net.stateful("CausalConvWithState", state, x, *weights, state, channels_last=last, **attributes)


def decay_constants(net, heads):
    """`a_log` and `dt_bias`, for decays from about 0.999 to 0.5."""
    return [net.constant(net.rng.uniform(*limits, heads), F32) for limits in [(-3, 0), (-4, 0)]]


def f32_state(net, *shape):
    return net.state(*shape, dtype=F32, fixed_axes=3)
