"""Finds the attention whose keys may serve as its values, so that one cache does for both."""

from onnx import NodeProto

from .links import COSINES, KEY, PAST_KEY, SINES, VALUE, Links, attributes, takes_keys_as_they_are


def is_latent(node: NodeProto, links: Links) -> bool:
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
