"""Decides which of a graph's states share a buffer. Nibble's kernels allow more of that than ONNX Runtime's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from onnx import GraphProto, NodeProto

from nibble_models.folder import Folder, StateNames, Window

from .links import COSINES, KEY, PAST_KEY, PAST_VALUE, SINES, VALUE, Links, attributes, takes_keys_as_they_are
from .memory import Place

_RECURRENT = ("CausalConvWithState", "GatedDeltaNet", "LinearAttention")


@dataclass
class States:
    """A session's, by the way that they are held."""

    caches: dict[str, list[StateNames]] = field(default_factory=dict)  # The names of each buffer.
    in_place: list[StateNames] = field(default_factory=list)
    carried: list[StateNames] = field(default_factory=list)
    windows: set[Window] = field(default_factory=set)

    def remembers(self, earlier: int, length: int) -> bool:
        """Whether a sequence of `length` can go on from `earlier` instead."""
        if self.in_place or self.carried:
            return earlier == length
        return all(window.first_position(earlier) == window.first_position(length) for window in self.windows)


def sort_states(folder: Folder, places: Mapping[str, Place], place: Place, ours: Collection[str]) -> States:
    """`places` has the session's inputs, of which Nibble reads `ours`. `place` is that of its logits."""
    states = States()
    for names in (names for names in folder.states if names.past in places):
        if names.is_cache and folder.shares_cache:
            keys = names.same_as if names.same_as in states.caches and names.past in ours else None
            states.caches.setdefault(keys or names.past, []).append(names)
            states.windows |= {names.window} if names.window else set()
        elif names.is_in_place and names.past in ours and places[names.past] == place:
            states.in_place.append(names)
        else:
            states.carried.append(names)
    return states


def mark_sharing(graph: GraphProto, folder: Folder) -> Folder:
    """Notes in the folder's states what the graph allows."""
    links = Links(graph)

    def marked(names: StateNames) -> StateNames:
        node = links.only_reader(names.past)
        if node is None or names.present not in node.output or links.readers[names.present]:
            return names
        if not names.is_cache:
            return replace(names, is_in_place=node.op_type in _RECURRENT)
        if not names.window and _is_latent(node, links) and names.past == node.input[PAST_VALUE]:
            return replace(names, same_as=node.input[PAST_KEY])
        return names

    return replace(folder, states=tuple(map(marked, folder.states)))


def _is_latent(node: NodeProto, links: Links) -> bool:
    """Whether its values are its keys, and the output's channels in which the rotary makes them differ are dropped."""
    if node.op_type != "GroupQueryAttention" or len(node.input) <= SINES or not takes_keys_as_they_are(node):
        return False
    keys, rotated = node.input[PAST_KEY], 2 * links.table_width(node.input[COSINES])
    if not node.input[KEY] or node.input[KEY] != node.input[VALUE] or keys not in links.inputs:
        return False
    reshape = links.only_reader(node.output[0])
    split = links.only_reader(reshape.output[0]) if reshape and reshape.op_type == "Reshape" else None
    if not (reshape and split and split.op_type == "Split" and links.only_reader(keys) and rotated):
        return False
    shape, sizes = links.integers(reshape.input[1]), links.integers(split.input[-1])
    head_size = links.inputs[keys].shape.dim[-1].dim_value
    is_dropped = not links.readers[split.output[0]] and split.output[0] not in links.outputs
    splits_heads = attributes(split).get("axis", 0) in (-1, len(shape) - 1) and sum(sizes) == head_size > 0
    return is_dropped and splits_heads and sizes[0] >= rotated
