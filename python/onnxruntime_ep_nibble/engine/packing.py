"""Adapts a decoder's graph for the packed runner, which puts all sequences of a step on the token axis."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto, TensorProto, helper

from nibble_models.folder import Folder, StateNames

from .graph import drop_unused, narrow_tokens, require_cache_sizes, select_rows
from .independence import TOKENS, Shape, UnpackableError, require_independence
from .latent import is_latent
from .links import KEY, OWN_DOMAIN, PAST_KEY, PAST_VALUE, QUERY, VALUE, Links, attributes, shape_of
from .rotary import fold_rotary
from .runner import BLOCK_SIZE
from .unpaging import keep_every_row, unpage

# The new inputs: where each sequence's tokens begin, how many it had before, its two states, and a pool's blocks.
CUMULATIVE, PAST_LENGTHS, STATES, TABLE = "nibble.cumulative", "nibble.past_lengths", "nibble.states", "nibble.table.{}"

_ATTENTION = "NibblePagedAttention"
# Each input of paged attention from its tables on, by its place in GroupQueryAttention. None is for the slots.
_LATER_INPUTS = (7, 8, None, 11, 14, 15)
_LENGTHS = (5, 6)
# GroupQueryAttention's own attributes, where they ask for nothing or only say how a cache is held.
_IDLE = {("causal", 1), ("qk_output", 0), ("kv_cache_bit_width", 0), *(("sliding_window_cache", on) for on in (0, 1))}
_RECURRENT = {
    "CausalConvWithState": ("NibblePackedConv", 3),
    "GatedDeltaNet": ("NibblePackedDeltaNet", 6),
    "LinearAttention": ("NibblePackedLinearAttention", 3),
}
_LEAST_OPSET = 13  # Axes had other meanings and defaults before it.


@dataclass
class Packing:
    """The tensors of each pool. The first window is None."""

    caches: dict[int | None, list[StateNames]] = field(default_factory=lambda: {None: []})
    states: list[StateNames] = field(default_factory=list)


def pack(model: ModelProto, folder: Folder) -> Packing:
    """Changes `model` in place, also where it raises an UnpackableError."""
    graph, names = model.graph, folder.token_inputs
    if any(not opset.domain and opset.version < _LEAST_OPSET for opset in model.opset_import):
        raise UnpackableError(f"the graph's opset is older than {_LEAST_OPSET}")
    unpage(graph, folder)
    require_cache_sizes(graph, folder)
    keep_every_row(graph, folder)
    narrow_tokens(graph, names["input_ids"])
    fold_rotary(graph, folder)
    drop_unused(graph, folder)
    swapper = _Swapper(model, folder)
    for node in graph.node:
        if node.domain == "com.microsoft" and node.op_type == "GroupQueryAttention":
            swapper.swap_attention(node)
        elif node.domain == "com.microsoft" and node.op_type in _RECURRENT:
            swapper.swap_recurrence(node)
    swapper.declare_inputs()
    drop_unused(graph, folder)
    inputs = {value.name: value.type.tensor_type for value in graph.input}
    per_token = {name: _token_shape(shape_of(inputs[name])) for name in swapper.token_inputs if name in inputs}
    if others := sorted(inputs.keys() - per_token.keys() - swapper.own_inputs()):
        raise UnpackableError(f"the graph reads {others[0]}")
    if names["input_ids"] not in inputs or inputs[names["input_ids"]].elem_type != TensorProto.INT32:
        raise UnpackableError(f"{names['input_ids']} is not read by an embedding alone")
    require_independence(graph, per_token, _token_operands, folder.logits_output)
    select_rows(graph, folder)
    return swapper.packing


def _token_shape(declared: Sequence[int | str]) -> Shape:
    return [*(size if isinstance(size, int) else 1 for size in declared[:-1]), TOKENS]


def _token_operands(node: NodeProto) -> list[str] | None:
    """Of a node with state: all its inputs but the pools and our own integers."""
    if node.domain != OWN_DOMAIN:
        return None
    if node.op_type == _ATTENTION:
        return [*node.input[: VALUE + 1], *node.input[8:]]
    [pool] = (place for op, place in _RECURRENT.values() if op == node.op_type)
    return [name for place, name in enumerate(node.input[2:]) if place != pool]


class _Swapper:
    def __init__(self, model: ModelProto, folder: Folder) -> None:
        self._model, self._folder, self._links, self.packing = model, folder, Links(model.graph), Packing()
        self._names = {names.past: names for names in folder.states}
        self._declared = {value.name: value.type.tensor_type for value in [*model.graph.input, *model.graph.output]}
        self._integers: dict[str, list[int | str]] = {}
        self.token_inputs = folder.token_inputs["input_ids"], folder.token_inputs["position_ids"]

    def swap_attention(self, node: NodeProto) -> None:
        given, stated = dict(enumerate(node.input)), attributes(node)
        taken = {QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE, *_LENGTHS, *_LATER_INPUTS}
        if others := [name for place, name in given.items() if name and place not in taken]:
            raise UnpackableError(f"the attention {node.name!r} has the input {others[0]}")
        caches = self._states_of(node, [PAST_KEY, PAST_VALUE])
        _, size = self._folder.cache_sizes(shape_of(self._declared[caches[0].past]))
        stated = {key: value for key, value in stated.items() if not (isinstance(value, int) and (key, value) in _IDLE)}
        if is_latent(node, self._links):
            caches, given[VALUE], given[PAST_VALUE] = caches[:1], "", ""
            stated |= {"kv_cache_layout": "LATENT", "v_head_size": size, "scale": stated.get("scale") or size**-0.5}
        stated["heads_first"] = 1
        window = stated.get("local_window_size", -1)
        window = window if 0 < window < self._folder.context_length else None
        self.packing.caches.setdefault(window, []).extend(caches)
        pool = list(self.packing.caches).index(window)
        for names in caches:
            self._declare(names, [f"nibble.blocks.{pool}", stated.get("kv_num_heads", 0), BLOCK_SIZE, size])
        table = TABLE.format(pool)
        first = [given[place] for place in (QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE)]
        later = [given.get(place or -1, "") for place in _LATER_INPUTS]
        self._swap(node, _ATTENTION, [*first, CUMULATIVE, PAST_LENGTHS, table, *later], caches, stated)
        self._integers |= {PAST_LENGTHS: ["nibble.batch"], table: ["nibble.batch", "nibble.width"]}

    def swap_recurrence(self, node: NodeProto) -> None:
        op, place = _RECURRENT[node.op_type]
        [names] = self._states_of(node, [place])
        sizes = shape_of(self._declared[names.past])[1:]
        if not sizes or not all(isinstance(size, int) for size in sizes):
            raise UnpackableError(f"the size of {names.past} is unknown")
        self.packing.states.append(names)
        self._declare(names, ["nibble.slots", *sizes])
        self._swap(node, op, [CUMULATIVE, STATES, *node.input], [names], attributes(node))
        self._integers[STATES] = ["nibble.batch", 2]

    def declare_inputs(self) -> None:
        for name, shape in (self._integers | {CUMULATIVE: ["nibble.bounds"]}).items():
            self._model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT32, shape))
        self._model.opset_import.append(helper.make_opsetid(OWN_DOMAIN, 1))

    def own_inputs(self) -> set[str]:
        pools = [*self.packing.caches.values(), self.packing.states]
        return {CUMULATIVE, *self._integers, *(names.past for pool in pools for names in pool)}

    def _states_of(self, node: NodeProto, places: Sequence[int]) -> list[StateNames]:
        """Each must go from the graph's input through this node alone to the graph's output."""
        links, pasts = self._links, [name for place, name in enumerate(node.input) if place in places]
        found = [self._names[past] for past in pasts if past in self._names and past in links.inputs]
        presents = [names.present for names in found]
        is_own = all(
            links.only_reader(names.past) and names.present in links.outputs and not links.readers[names.present]
            for names in found
        )
        if len(found) != len(places) or not is_own or list(filter(None, node.output[1:])) != presents:
            raise UnpackableError(f"the state of the {node.op_type} node {node.name!r} is not its own")
        return found

    def _declare(self, names: StateNames, shape: Sequence[int | str]) -> None:
        for declared in (self._declared[names.past], self._declared[names.present]):
            declared.CopyFrom(helper.make_tensor_type_proto(declared.elem_type, shape).tensor_type)

    def _swap(
        self, node: NodeProto, op: str, inputs: list[str], states: list[StateNames], stated: dict[str, object]
    ) -> None:
        while not inputs[-1]:
            inputs.pop()
        outputs = [node.output[0], *(names.present for names in states)]
        stated = stated | {"packed_decode": 1}
        node.CopyFrom(helper.make_node(op, inputs, outputs, node.name, None, OWN_DOMAIN, None, **stated))
