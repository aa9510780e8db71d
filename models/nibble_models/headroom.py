"""Keeps a decoder's residual stream within f16's range.

In many models it grows to a million times its first size. A norm hides the stream's scale, so a model with large
embeddings can carry it divided by a power of two, and give the same logits.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .quantized import Quantized

# An embedding's typical value is brought down to this, or up to twice as much. That leaves room for values 2^21 times
# as large, and full precision down to 2^-8 times.
_TYPICAL_EXPONENT = -6
_MAX_SHIFT = 10  # So that the factor itself is a normal f16.
_SAMPLED_ROWS = 1024


def stream_scale(embedding: NDArray[Any] | Quantized, embedding_scale: float) -> float:
    """The factor, at most 1, for the embedding and for all that is added to it."""
    rows = slice(None, None, -(-embedding.shape[0] // _SAMPLED_ROWS))
    if isinstance(embedding, Quantized):
        zeros = None if embedding.zeros is None else embedding.zeros[rows]
        sample = replace(
            embedding, codes=embedding.codes[rows], scales=embedding.scales[rows], zeros=zeros
        ).dequantize()
    else:
        sample = embedding[rows]
    typical = math.sqrt(np.square(sample.astype(np.float64)).mean()) * embedding_scale
    shift = math.floor(math.log2(typical)) - _TYPICAL_EXPONENT if typical > 0 else 0
    return 2.0 ** -min(max(shift, 0), _MAX_SHIFT)
