"""The nodes whose weights calibration rounds again, each with the names of the values that it needs recorded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..jobs import VALUES_PER_JOB, Job
from ..matrix import Matrix
from ..operands import Put
from ..quantize import nonzero
from ..quantized import Floats, Form
from .feedback import Feedback, moments

Samples = Mapping[str, NDArray[Any]]  # [tokens, channels]

# Every expert also sees this many tokens from all over the text, which together count as half as many of its own.
# So one that is chosen rarely, or never, is rounded for the layer's usual inputs, not for its few tokens.
_COMMON_TOKENS, _COMMON_WEIGHT = 2048, 0.5
_MAX_OWN_TOKENS = 8192
_BALANCE = 0.2  # In theory a quarter, but the sizes are estimates.
_BALANCE_RANGE = 0.5, 4.0


@dataclass(frozen=True)
class Dense:
    x: str
    matrix: Matrix
    form: Form
    put: Put

    @property
    def needs(self) -> dict[str, int]:
        return {self.x: self.matrix.shape[1]}

    def jobs(self, samples: Samples) -> Iterator[Job]:
        n, k = self.matrix.shape

        def run() -> None:
            feedback = Feedback(moments(samples[self.x]), self.form)
            for rows in np.array_split(np.arange(n), -(-n * k // (4 * VALUES_PER_JOB))):
                self.put(rows[0], feedback.quantize(self.matrix.floats(rows)))

        yield Job(n * k, run)


@dataclass(frozen=True)
class Routed:
    x: str
    scores: str
    layers: Sequence[Sequence[Matrix]]  # FC1 and FC2 of each expert.
    attributes: Mapping[str, Any]  # QMoE's.
    form: Form
    puts: Sequence[Put]

    @property
    def needs(self) -> dict[str, int]:
        return {self.x: self.layers[0][0].shape[1], self.scores: len(self.layers[0])}

    def jobs(self, samples: Samples) -> Iterator[Job]:
        scores = samples[self.scores].astype(np.float32)
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self.attributes["k"]].copy()
        odds = np.exp(np.take_along_axis(scores, chosen, axis=1) - scores.max(axis=1, keepdims=True))
        shares = odds / odds.sum(axis=1, keepdims=True)
        for index, pair in enumerate(zip(*self.layers, strict=True)):
            size = sum(matrix.shape[0] * matrix.shape[1] for matrix in pair)
            yield Job(size, partial(self._round, index, samples[self.x], chosen, shares))

    def _round(self, index: int, inputs: NDArray[Any], chosen: NDArray[np.intp], shares: Floats) -> None:
        own, places = np.nonzero(chosen == index)
        kept = _spread(len(own), _MAX_OWN_TOKENS)
        own, common = own[kept], _spread(len(inputs), _COMMON_TOKENS)
        weights = shares[own, places[kept]]
        weights = np.r_[weights * (len(own) / (weights.sum() or 1)), np.full(len(common), _COMMON_WEIGHT, np.float32)]
        x, bias = inputs[np.r_[own, common]].astype(np.float32), self.layers[0][index].bias
        first, second = (layer[index].dequantize() for layer in self.layers)
        inner = moments(activate(x @ first.T + (0 if bias is None else bias), self.attributes), weights)
        first, second, inner = self._balanced(first, second, inner)
        for put, matrix, products in zip(self.puts, (first, second), (moments(x, weights), inner), strict=True):
            put(index * len(matrix), Feedback(products, self.form).quantize(matrix))

    def _balanced(self, first: Floats, second: Floats, inner: Floats) -> tuple[Floats, Floats, Floats]:
        """The same function, with larger weights in FC2 where its inputs are large, so that these round more finely."""
        if "swiglu_limit" in self.attributes or self.layers[0][0].bias is not None:  # Those would need scaling too.
            return first, second, inner
        factors = inner.diagonal() ** _BALANCE / nonzero(np.square(second).mean(axis=0)) ** _BALANCE
        factors = (factors / np.median(factors)).clip(*_BALANCE_RANGE)
        divisors = np.sqrt(factors) if len(first) == len(factors) else np.c_[np.ones_like(factors), factors].reshape(-1)
        return first / divisors[:, None], second * factors, inner / np.outer(factors, factors)


def activate(y: Floats, attributes: Mapping[str, Any]) -> Floats:
    """What FC2 is given, for FC1's outputs."""
    if attributes["activation_type"] == "relu2":
        return np.square(np.maximum(y, 0))
    limit = attributes.get("swiglu_limit", np.inf)
    gate, up = np.minimum(y[:, 0::2], limit), y[:, 1::2].clip(-limit, limit) + attributes.get("activation_beta", 0)
    is_gelu = attributes["activation_type"] == "geglu"
    half = gate * (0.79788456 + 0.03567741 * gate * gate if is_gelu else attributes["activation_alpha"] / 2)
    return np.asarray(gate * (1 + np.tanh(half)) / 2 * up, np.float32)


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """At most `most` of `count` indices, in order. Even steps could keep hitting one position of every sequence."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
