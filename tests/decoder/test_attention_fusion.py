"""The norms, the parts and the gate that attention takes in, and the look-alikes that it must not."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import F16
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import assert_close
from .attention_node import Case
from .attention_reference import attention, paged_attention
from .net import launches, verbose
from .paged_node import Paged, serialized
from .test_attention import each_float, on_providers, window

EPSILONS = {"query": 0.5, "key": 0.125, "value": 0.25}


class Block:
    """One tensor is split into a query, a key, a value and a gate. Each tensor goes by its name in `values`."""

    def __init__(self, case, dtype):
        self.case, self.dtype, self.rng, self.graph = case, dtype, np.random.default_rng(1), Graph()
        self.feeds = self.inputs()
        parts = {name: self.feeds.pop(name) for name in EPSILONS}
        parts["gate"] = (3 * self.rng.standard_normal(parts["query"].shape)).astype(dtype)
        self.values = {name: part.astype(np.float64) for name, part in parts.items()}
        self.feeds["parts"] = np.concatenate(list(parts.values()), axis=-1)
        for name, values in self.feeds.items():
            self.graph.input(name, values, fixed_axes=int(name == "parts"))
        self.node("Split", ["parts", self.constant([part.shape[-1] for part in parts.values()])], *parts, axis=-1)

    def inputs(self):
        return self.case.inputs(self.dtype, unread=0)

    def constant(self, values):
        name = f"c{len(self.graph.proto.initializer)}"
        self.graph.proto.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def node(self, kind, inputs, *outputs, **attributes):
        outputs = outputs or [f"{kind}{len(self.graph.proto.node)}"]
        self.graph.proto.node.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs[0]

    def norm(self, source, epsilon, span):
        x, gain = self.values[source], self.rng.uniform(0.5, 1.5, span).astype(self.dtype)
        spans = self.node("Reshape", [source, self.constant([0, 0, x.shape[-1] // span, span])])
        normalized = self.node("SimplifiedLayerNormalization", [spans, self.constant(gain)], epsilon=epsilon)
        name = self.node("Reshape", [normalized, self.constant([0, 0, x.shape[-1]])])
        rows = x.reshape(-1, span)
        rows = rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + epsilon) * gain.astype(np.float64)
        self.values[name] = rows.reshape(x.shape)
        return name

    def attention(self, parts, inputs):
        rest = ["past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache", "sin_cache"]
        output = self.node("GroupQueryAttention", [*parts, *rest], domain="com.microsoft", **self.case.attributes)
        self.values[output] = np.zeros_like(self.values["query"])
        for rows, (exact, *_) in zip(self.values[output], attention(self.case.attributes, inputs), strict=True):
            rows[: len(exact)] = exact
        return output

    def attend(self, parts, gate):
        inputs = self.feeds | {role: self.values[name] for role, name in zip(EPSILONS, parts, strict=True)}
        output = self.attention(parts, inputs)
        product = self.node("Mul", [self.node("Sigmoid", [gate]), output])
        self.values[product] = self.values[output] / (1 + np.exp(-self.values[gate]))
        return product, output

    def check(self, target, *outputs):
        """Gives the kinds of the nodes that went into the attention, and the number of launches."""
        for name in outputs:
            self.graph.output(name, self.dtype)
        inputs = {name: Buffer(target, x.dtype, x.shape, x) for name, x in self.feeds.items()}
        found = {name: Buffer(target, self.dtype, self.values[name].shape) for name in outputs}
        with captured_log() as log:
            session = target.session(serialized(self.graph), log_level=VERBOSE)
            binding = bind(session, inputs, found)
            session.run_with_iobinding(binding, verbose())
            binding.synchronize_outputs()
        for name, buffer in found.items():
            rows, heads = buffer.read(), (-1, self.case.head_size)
            assert_close(
                rows.reshape(heads), self.values[name].reshape(heads), tolerance(self.dtype, on_gpu=True), name
            )
        kinds = re.findall(r"fused (\w+) node .* into \w+Attention", log.text)
        return sorted(kinds), sum(count for count, _ in launches(log.text))


class PagedBlock(Block):
    def inputs(self):
        return self.case.inputs(self.dtype)

    def attention(self, parts, inputs):
        tensors = {name: name for name in self.feeds if name != "parts"} | dict(zip(EPSILONS, parts, strict=True))
        self.graph.proto.node.append(self.case.node(tensors, ["attended"]))
        self.values["attended"] = paged_attention(self.case.attributes, inputs)[0].reshape(self.values["query"].shape)
        return "attended"


NORM, GATE = ["SimplifiedLayerNormalization"], ["Mul", "Sigmoid"]
CASE = Case(tokens=3, lengths=(9, 2), rotary=32, packed=False)


@on_providers
@each_float
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens": 1, "lengths": (200, 5), "head_size": 256, "heads": 2, "kv_heads": 1},
        {"tokens": 1, "lengths": (40,), "head_size": 512, "heads": 2, "kv_heads": 1},
        {"tokens": 67, "lengths": (67, 3), "head_size": 256, "heads": 2, "kv_heads": 1, "more": window(20)},
        {"tokens": 33, "lengths": (33,), "head_size": 512, "heads": 4, "kv_heads": 1, "more": window(20)},
    ],
    ids=str,
)
def test_parts_norms_and_a_gate_are_one_launch(target, settings, dtype):
    block = Block(replace(CASE, **settings), dtype)
    parts = [block.norm(name, epsilon, block.case.head_size) for name, epsilon in EPSILONS.items()]
    product, _ = block.attend(parts, "gate")
    assert block.check(target, product) == (GATE + 3 * NORM, 1)


@on_providers
@each_float
@pytest.mark.parametrize("sequences", [((40, 1), (5, 1)), ((9, 1), (3, 35))], ids=["decode", "mixed"])
def test_paged_attention_takes_in_the_same(target, sequences, dtype):
    case = Paged(sequences, rotary=32, packed=False, batch_axis=True, more={"packed_decode": 1})
    block = PagedBlock(case, dtype)
    parts = [block.norm(name, epsilon, case.head_size) for name, epsilon in EPSILONS.items()]
    assert block.check(target, block.attend(parts, "gate")[0]) == (GATE + 3 * NORM, 1)
    block = PagedBlock(replace(case, batch_axis=False), dtype)
    assert block.check(target, block.attend(list(EPSILONS), "gate")[0]) == (GATE, 1)


@on_providers
@pytest.mark.parametrize("normalized", EPSILONS)
def test_a_norm_of_one_part_alone(target, normalized):
    block = Block(CASE, F16)
    parts = [block.norm(name, 0.5, CASE.head_size) if name == normalized else name for name in EPSILONS]
    assert block.check(target, block.attend(parts, "gate")[0]) == (GATE + NORM, 1)


@on_providers
def test_the_value_may_be_the_key_under_another_norm(target):
    block = Block(CASE, F16)
    parts = ["query", block.norm("key", 0.5, CASE.head_size), block.norm("key", 0.25, CASE.head_size)]
    assert block.check(target, block.attend(parts, "gate")[0]) == (GATE + 2 * NORM, 1)


@on_providers
def test_a_norm_of_another_span_or_with_another_use_stays(target):
    block = Block(CASE, F16)
    spans = [CASE.head_size // 2, CASE.head_size, 2 * CASE.head_size]
    parts = [block.norm(name, 0.5, span) for name, span in zip(EPSILONS, spans, strict=True)]
    assert block.check(target, block.attend(parts, "gate")[0], parts[1])[0] == GATE


@on_providers
def test_a_gate_stays_if_the_output_has_another_use(target):
    block = Block(CASE, F16)
    assert block.check(target, *block.attend(list(EPSILONS), "gate"))[0] == []


@on_providers
def test_a_gate_that_broadcasts_stays(target):
    block = Block(CASE, F16)
    block.feeds["shared"] = block.values["gate"][:1, :1].astype(F16)
    block.values["shared"] = block.feeds["shared"].astype(np.float64)
    block.graph.input("shared", block.feeds["shared"], fixed_axes=1)
    assert block.check(target, block.attend(list(EPSILONS), "shared")[0])[0] == []
