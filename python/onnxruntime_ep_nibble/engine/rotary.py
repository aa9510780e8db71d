"""Moves a rotary embedding into the attention that follows it, which counts the positions by itself."""

from typing import NamedTuple

from onnx import GraphProto, NodeProto, helper

from nibble_models.folder import Folder

from .links import COSINES, KEY, PAST_KEY, QUERY, SINES, Links, attributes, set_attribute, takes_keys_as_they_are

# Text has the same position along every axis, so the sections of a multimodal rotary do not matter.
_KNOWN = {"interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching", "mrope_section", "mrope_layout"}
_TABLE_STEP = 8  # ONNX Runtime's attention takes tables whose width is a multiple of this.


class _Rotary(NamedTuple):
    tables: tuple[str, ...]
    interleaved: int


def fold_rotary(graph: GraphProto, folder: Folder) -> None:
    """The tables get attention's type. A graph in which this finds every rotary no longer reads `position_ids`."""
    links, casts = Links(graph), {}
    for node in links.attentions:
        cache = links.inputs.get(node.input[PAST_KEY])
        if cache is None or len(cache.shape.dim) != 4 or attributes(node).get("do_rotary"):
            continue
        head_size = cache.shape.dim[3].dim_value or folder.head_size
        (query, rotary), (key, of_key) = (
            _before_rotary(node, place, head_size, links, folder) for place in (QUERY, KEY)
        )
        if rotary is None or rotary != of_key or not takes_keys_as_they_are(node):
            continue
        node.input.extend([""] * (SINES + 1 - len(node.input)))
        node.input[QUERY], node.input[KEY] = query, key
        for place, table in zip((COSINES, SINES), rotary.tables, strict=True):
            if links.constants[table].data_type == cache.elem_type:
                node.input[place] = table
            else:
                node.input[place] = name = f"nibble.{table}.{cache.elem_type}"
                casts[name] = helper.make_node("Cast", [table], [name], name, to=cache.elem_type)
        set_attribute(node, "do_rotary", 1)
        set_attribute(node, "rotary_interleaved", rotary.interleaved)
    for cast in casts.values():
        graph.node.insert(0, cast)


def _before(name: str, op: str, links: Links, axis: int = 0) -> str:
    """The input of the node that makes the tensor, if that is such a node on this axis. Else the tensor."""
    maker = links.makers.get(name, NodeProto())
    return str(maker.input[0]) if maker.op_type == op and links.integers(maker.input[-1]) == [axis] else name


def _before_rotary(
    attention: NodeProto, place: int, head_size: int, links: Links, folder: Folder
) -> tuple[str, _Rotary | None]:
    """The tensor that is rotated, in attention's type, and how. None unless attention can do the same."""
    outer = links.makers.get(attention.input[place], NodeProto())
    rotated_name = outer.input[0] if outer.op_type == "Cast" else attention.input[place]
    node = links.makers.get(_before(rotated_name, "Squeeze", links), NodeProto())
    if node.domain != "com.microsoft" or node.op_type not in ("RotaryEmbedding", "MRotaryEmbedding"):
        return "", None
    source, positions, *tables = node.input
    if node.output[0] != rotated_name:  # A paged export gives the rotary a sequence axis, and takes that away again.
        source, positions = _before(source, "Unsqueeze", links), _before(positions, "Unsqueeze", links, axis=1)
        if source == node.input[0]:
            return "", None
    if outer.op_type == "Cast":
        inner = links.makers.get(source, NodeProto())
        if inner.op_type != "Cast" or links.types.get(inner.input[0]) != attributes(outer).get("to"):
            return "", None
        source = inner.input[0]
    stated, widths = attributes(node), {2 * links.table_width(table) for table in tables}
    heads = attributes(attention).get("num_heads" if place == QUERY else "kv_num_heads")
    rotated = stated.get("rotary_embedding_dim") or head_size
    is_plain = (
        positions == folder.token_inputs["position_ids"]
        and stated.keys() <= _KNOWN
        and (stated.get("num_heads") == heads or (not stated.get("num_heads") and rotated == head_size))
        and len(tables) == 2
        and widths == {rotated}
        and rotated % (2 * _TABLE_STEP) == 0
    )
    return source, _Rotary(tuple(tables), stated.get("interleaved", 0)) if is_plain else None
