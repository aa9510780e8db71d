"""Makes a GroupQueryAttention node with its inputs, runs it on a target, and judges its three outputs."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import F16
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import NODE_NAME, assert_close
from .attention_reference import attention, rows_held

INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache"),
    *("sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight"),
    *("k_norm_weight", "query_seqlens"),
)
CACHES = {"past_key": "present_key", "past_value": "present_value"}
OUTPUTS = ("output", *CACHES.values())


@dataclass(frozen=True)
class Case:
    tokens: int = 1
    lengths: tuple[int, ...] = (9,)  # of each sequence, after the step
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    capacity: int | None = None  # of the past; by default what a growing cache has
    shared: bool = False
    has_past: bool = True
    packed: bool = True
    rotary: int = 0
    norm: bool = False
    sinks: bool = False
    spread: float = 1  # of the queries
    more: dict = field(default_factory=dict)

    @property
    def attributes(self):
        return {"num_heads": self.heads, "kv_num_heads": self.kv_heads, "do_rotary": int(self.rotary > 0)} | self.more

    def inputs(self, dtype=F16, unread=np.nan):
        """`unread` fills the padding tokens, and the rows of the cache that hold nothing."""
        rng, batch, total = np.random.default_rng(0), len(self.lengths), max(self.lengths)
        capacity = total - self.tokens if self.capacity is None else self.capacity
        counts = (self.heads, self.kv_heads, self.kv_heads)
        parts = [rng.standard_normal((batch, self.tokens, count * self.head_size)) for count in counts]
        parts[0] *= self.spread
        caches = rng.standard_normal((2, batch, self.kv_heads, capacity, self.head_size))
        for index, length in enumerate(self.lengths):
            caches[:, index, :, rows_held(self.attributes, capacity, max(length - self.tokens, 0)) :] = unread
            for part in parts:
                part[index, length:] = unread
        floats = {"query": np.concatenate(parts, axis=-1)} if self.packed else dict(zip(INPUTS[:3], parts, strict=True))
        if self.has_past:
            floats |= dict(zip(CACHES, caches, strict=True))
        if self.rotary:
            angles = rng.uniform(-np.pi, np.pi, (total, self.rotary // 2))
            floats |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        if self.norm:
            floats |= {name: rng.uniform(0.5, 1.5, self.head_size) for name in ("q_norm_weight", "k_norm_weight")}
        if self.sinks:
            floats["head_sink"] = 2 + rng.standard_normal(self.heads)
        return {name: values.astype(dtype) for name, values in floats.items()} | lengths_of(self.lengths)


def lengths_of(lengths, total=None):
    total = max(lengths) if total is None else total
    return {"seqlens_k": np.array(lengths, np.int32) - 1, "total_sequence_length": np.array(total, np.int32)}


def model_of(attributes, inputs, outputs=OUTPUTS, stated=("query",)):
    """Only the `stated` inputs declare a size: that of their last axis, and for the key its tokens too."""
    graph = Graph()
    for name, values in inputs.items():
        graph.input(name, values, fixed_axes=(2 if name == "key" else 1) * (name in stated))
    for name in outputs:
        graph.output(name, inputs["past_key" if name != "output" and "past_key" in inputs else "query"].dtype)
    names = [name * (name in inputs) for name in INPUTS[: max(map(INPUTS.index, inputs)) + 1]]
    node = helper.make_node("GroupQueryAttention", names, outputs, NODE_NAME, domain="com.microsoft", **attributes)
    graph.proto.node.append(node)
    return graph.model()


class Step:
    """One run's tensors in the target's memory, at addresses that stay."""

    def __init__(self, target, session, case, inputs, skew=0):
        self._session, (batch, tokens, _), dtype = session, inputs["query"].shape, inputs["query"].dtype
        self.inputs = {name: Buffer(target, x.dtype, x.shape, x, skew) for name, x in inputs.items()}
        capacity = inputs["past_key"].shape[2] if case.has_past else 0
        if not case.more.get("sliding_window_cache"):
            capacity = max(capacity, int(inputs["total_sequence_length"]))
        self.outputs = {"output": Buffer(target, dtype, (batch, tokens, case.heads * case.head_size), skew=skew)}
        for past, present in CACHES.items():
            shape = (batch, case.kv_heads, capacity, case.head_size)
            self.outputs[present] = self.inputs[past] if case.shared else Buffer(target, dtype, shape, skew=skew)

    def run(self, options=None):
        binding = bind(self._session, self.inputs, self.outputs)
        self._session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        return [buffer.read() for buffer in self.outputs.values()]


def judge(target, attributes, inputs, found):
    """Each head of a token is a row of its own, so that a wrong one cannot hide among the others."""
    bound = tolerance(inputs["query"].dtype, on_gpu=target.on_gpu)
    for index, (output, keys, values) in enumerate(attention(attributes, inputs)):
        found_output, found_keys, found_values = (array[index] for array in found)
        (_, held, size), tokens = keys.shape, len(output)
        assert_close(found_output[:tokens].reshape(-1, size), output.reshape(-1, size), bound, "output")
        assert_close(found_keys[:, :held].reshape(-1, size), keys.reshape(-1, size), bound, "present_key")
        np.testing.assert_array_equal(found_values[:, :held].astype(np.float64), values, "present_value")
        assert target.route == "ort" or (found_output[tokens:] == 0).all(), "the padding's output is not zero"


def check(target, case, inputs, skew=0):
    session = target.session(model_of(case.attributes, inputs))
    judge(target, case.attributes, inputs, Step(target, session, case, inputs, skew).run())
