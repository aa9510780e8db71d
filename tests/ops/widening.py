"""What a back end with kernels for int4, int8 and float weights alone takes a node for."""

import numpy as np


def widened_bits(node):
    """4, 8, or None for floats. FP4 counts as 8, whose variants it shares. `node` has the values of all its weights."""
    if node.op != "MatMulNBits":
        is_fp4 = node.attributes.get("quant_type", "int") != "int"
        return None if node.op == "MoE" else 8 if is_fp4 else max(4, node.attributes.get("expert_weight_bits", 4))
    bits, groups = node.attributes.get("bits", 4), np.arange(node.attributes["K"]) // node.attributes["block_size"]
    if not np.array_equal(node.inputs.get("g_idx", groups)[: len(groups)], groups):
        return None
    width, zeros = max(4, bits), node.inputs.get("zero_points")
    if zeros is None or zeros.dtype == np.uint8:
        return width
    centred = zeros.astype(np.float64) - 2 ** (bits - 1) + 2 ** (width - 1)
    return width if np.isin(centred, np.arange(2**width)).all() else None
