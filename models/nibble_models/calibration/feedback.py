"""Rounding with error feedback, as in GPTQ: the weights still to be rounded make up for the errors of those before."""

import numpy as np

from ..quantize import as_codes, best_scales, nearest_steps, nonzero
from ..quantized import Floats, Form, Quantized

# Added to every input's mean square, as a share of the median one. It stands for the texts that were not seen.
_DAMPING = 0.6
_TOKENS_PER_PASS = 2048


def moments(inputs: Floats, weights: Floats | None = None) -> Floats:
    """The products of each pair of inputs, summed over the tokens, which are the rows, and damped.

    A token counts by its length, not by the square of that, so that a few huge ones do not decide everything.
    """
    total = np.zeros((inputs.shape[1],) * 2, np.float32)
    for start in range(0, len(inputs), _TOKENS_PER_PASS):
        part = slice(start, start + _TOKENS_PER_PASS)
        rows = inputs[part].astype(np.float32)
        factors = (1 if weights is None else weights[part]) / nonzero(np.linalg.norm(rows, axis=1))
        rows *= np.sqrt(factors)[:, None]
        total += rows.T @ rows
    squares = total.diagonal()
    # The second term outweighs the rounding of the sums, which could otherwise leave no Cholesky factor.
    np.fill_diagonal(total, squares + (max(_DAMPING * np.median(squares), 1e-6 * squares.sum()) or 1))
    return total


class Feedback:
    """Rounds any rows of a matrix so that their products with inputs of these moments change least."""

    def __init__(self, moments: Floats, form: Form) -> None:
        # The largest inputs go first, while most weights are left to make up for them. Blocks stay together.
        squares, self._form = moments.diagonal().reshape(-1, form.block_size), form
        self._blocks = np.argsort(-squares.max(axis=1), kind="stable")
        places = np.argsort(-squares, axis=1, kind="stable") + form.block_size * np.arange(len(squares))[:, None]
        self._order = places[self._blocks].reshape(-1)
        backwards = np.ix_(self._order[::-1], self._order[::-1])
        factor = np.linalg.cholesky(moments[backwards].astype(np.float64))[::-1, ::-1]
        # Row i has the share of each earlier weight's error that weight i takes over. What then remains of its own
        # error costs `_importance[i]`.
        self._shares = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
        self._importance = np.square(factor.diagonal() / factor.diagonal().max()).astype(np.float32)

    def quantize(self, weights: Floats) -> Quantized:
        bits, size = self._form.bits, self._form.block_size
        errors = weights.T[self._order]  # A block holds its weights here until it has been rounded.
        steps, scales = np.empty_like(errors), np.empty((len(self._blocks), len(weights)), np.float32)
        for start, number in zip(range(0, len(errors), size), self._blocks, strict=True):
            block = slice(start, start + size)
            shares, own = self._shares[block, block], steps[block]
            wanted = errors[block] + np.linalg.inv(shares) @ (self._shares[block, :start] @ errors[:start])
            scales[number] = best_scales(wanted, bits, self._importance[block, None])
            wanted /= nonzero(scales[number])
            for i in range(size):
                own[i] = nearest_steps(wanted[i] + shares[i, :i] @ wanted[:i], bits)
                wanted[i] -= own[i]
            errors[block] -= own * scales[number]
        return Quantized(bits, as_codes(steps[np.argsort(self._order)].T, bits), scales.T)
