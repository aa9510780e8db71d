"""Makes a PagedAttention or NibblePagedAttention node with its inputs, runs it on a target, and judges the result."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from onnxruntime_ep_nibble._runtime import Buffer, bind
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import F16
from onnxruntime_ep_nibble.nodes.reference import tolerance

from ..ops.checks import NODE_NAME, assert_close
from .attention_reference import by_slot, paged_attention

INPUTS = (
    *("query", "key", "value", "key_cache", "value_cache", "cumulative_sequence_length", "past_seqlens"),
    *("block_table", "cos_cache", "sin_cache", "slot_mapping", "head_sink", "q_norm_weight", "k_norm_weight"),
    *("k_scale", "v_scale", "attention_metadata"),
)
CACHES = {"key_cache": "key_cache_out", "value_cache": "value_cache_out"}
OWN, STANDARD = "NibblePagedAttention", "PagedAttention"
DOMAINS = {OWN: "com.microsoft.experimental", STANDARD: "com.microsoft"}


@dataclass(frozen=True)
class Paged:
    sequences: tuple[tuple[int, int], ...] = ((8, 1), (0, 5), (30, 3))  # each one's past, and its new tokens
    padding: int = 0  # tokens of no sequence
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    block_size: int = 16
    kind: str = OWN
    batch_axis: bool = False
    packed: bool = True
    latent: bool = False
    rotary: int = 0
    norm: bool = False
    sinks: bool = False
    more: dict = field(default_factory=dict)

    @property
    def attributes(self):
        attributes = {"num_heads": self.heads, "kv_num_heads": self.kv_heads, "do_rotary": int(self.rotary > 0)}
        return attributes | ({"kv_cache_layout": "LATENT", "scale": 0.04} if self.latent else {}) | self.more

    def inputs(self, dtype=F16, seed=0):
        """Blocks are in random order. What no query sees is NaN, or -1 in the table."""
        rng, size, window = np.random.default_rng(seed), self.block_size, self.more.get("local_window_size", 1 << 30)
        pasts, counts = np.array(self.sequences).T
        cumulative, lengths = np.r_[0, counts.cumsum()], pasts + counts
        table = np.full((len(pasts), max(lengths) // size + 2), -1)
        order = rng.permutation(table.size + 1)
        pools = np.full((2, len(order), size, self.kv_heads, self.head_size), np.nan)
        for index, (past, count) in enumerate(self.sequences):
            seen = np.arange(max(past + 1 - window, 0), past + count if count else 0)
            table[index, seen // size] = order[index * table.shape[1] + seen // size]
            held = seen[seen < past]
            pools[:, table[index, held // size], held % size] = rng.standard_normal((2, len(held), *pools.shape[3:]))
        pools = pools.swapaxes(2, 3) if self.more.get("heads_first") else pools
        heads = (self.heads, self.kv_heads) + (self.kv_heads,) * (not self.latent)
        parts = [rng.standard_normal((cumulative[-1] + self.padding, count * self.head_size)) for count in heads]
        for part in parts:
            part[cumulative[-1] :] = np.nan
        parts = [np.concatenate(parts, axis=-1)] if self.packed and not self.latent else parts
        floats = {name: part[None] if self.batch_axis else part for name, part in zip(INPUTS, parts, strict=False)}
        floats |= dict(zip(CACHES, pools[: 1 if self.latent else 2], strict=False))
        if self.rotary:
            angles = rng.uniform(-np.pi, np.pi, (max(lengths), self.rotary // 2))
            floats |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        if self.norm:
            floats |= {name: rng.uniform(0.5, 1.5, self.head_size) for name in ("q_norm_weight", "k_norm_weight")}
        if self.sinks:
            floats["head_sink"] = 2 + rng.standard_normal(self.heads)
        integers = {"cumulative_sequence_length": cumulative, "past_seqlens": pasts, "block_table": table}
        floats = {name: values.astype(dtype, order="C") for name, values in floats.items()}
        return floats | {name: values.astype(np.int32) for name, values in integers.items()}

    def node(self, tensors, outputs):
        """`tensors` has the name of each input that is present."""
        names = [tensors.get(name, "") for name in INPUTS[: max(map(INPUTS.index, tensors)) + 1]]
        return helper.make_node(self.kind, names, outputs, NODE_NAME, domain=DOMAINS[self.kind], **self.attributes)

    def graph(self, inputs, outputs=None, stated=("query",)):
        """Only the `stated` inputs declare a size: that of their last axis."""
        graph, outputs = Graph(), outputs or outputs_of(inputs)
        for name, values in inputs.items():
            graph.input(name, values, fixed_axes=int(name in stated))
        for name in outputs:
            graph.output(name, inputs["query" if name == "output" else "key_cache"].dtype)
        graph.proto.node.append(self.node({name: name for name in inputs}, outputs))
        return graph

    def model(self, *arguments, **settings):
        return serialized(self.graph(*arguments, **settings))


def outputs_of(inputs):
    return ["output", *(output for name, output in CACHES.items() if name in inputs)]


def serialized(graph):
    model = onnx.load_from_string(graph.model())
    model.opset_import.append(helper.make_opsetid(DOMAINS[OWN], 1))
    return model.SerializeToString()


class Step:
    """One run's tensors in the target's memory, at addresses that stay. The caches are updated in place."""

    def __init__(self, target, session, case, inputs, skew=0):
        self._session, query = session, inputs["query"]
        self.inputs = {name: Buffer(target, x.dtype, x.shape, x, skew) for name, x in inputs.items()}
        width = case.heads * (case.more.get("v_head_size") or case.head_size)
        buffers = {"output": Buffer(target, query.dtype, (*query.shape[:-1], width), skew=skew)}
        self._results = buffers | {output: self.inputs[name] for name, output in CACHES.items() if name in inputs}
        self.outputs = {output.name: self._results[output.name] for output in session.get_outputs()}

    def run(self, options=None):
        binding = bind(self._session, self.inputs, self.outputs)
        self._session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        return [buffer.read() for buffer in self._results.values()]


def judge(target, case, inputs, found, bound=None):
    """Each head of a token is a row of its own. Rows of the pools that the step does not write keep their values."""
    bound = bound or tolerance(inputs["query"].dtype, on_gpu=target.on_gpu)
    expected, pools = paged_attention(case.attributes, inputs)
    assert found[0].shape[:-1] == inputs["query"].shape[:-1], found[0].shape
    output, is_zero = found[0].reshape(expected.shape), (expected == 0).all(axis=-1)
    assert (output[is_zero] == 0).all(), "the output of padding, or of a query that sees nothing, is not zero"
    if not is_zero.all():
        assert_close(output[~is_zero], expected[~is_zero], bound, "output")
    for name, pool, after in zip(CACHES, pools, found[1:], strict=False):
        before, after = (by_slot(case.attributes, rows).astype(np.float64) for rows in (inputs[name], after))
        is_new = ~np.isclose(pool, before, 0, 0, equal_nan=True).all(axis=-1) & (name == "key_cache")
        np.testing.assert_array_equal(after[~is_new], pool[~is_new], name)
        if is_new.any():
            assert_close(after[is_new], pool[is_new], bound, name)


def check(target, case, inputs, skew=0, **options):
    session = target.session(case.model(inputs), options)
    found = Step(target, session, case, inputs, skew).run()
    judge(target, case, inputs, found)
    return found
