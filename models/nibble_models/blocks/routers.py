"""How a mixture chooses its experts, and weighs them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..quantized import Floats
from ..scope import Scope


class Routing(NamedTuple):
    """QMoE's inputs, [tokens, experts]. It chooses the highest scores, and without weights takes their softmax."""

    scores: str
    weights: str = ""


@dataclass(frozen=True)
class Router:
    """By the softmax of its logits."""

    experts: int
    chosen: int
    module: str = "gate"
    normalize: bool = True  # The chosen experts' weights sum to 1.
    bias: bool = False

    def route(self, scope: Scope, x: str) -> Routing:
        # It stays in float: rounding it changes which experts are chosen, to save very little.
        weights = scope.dense(self.module, self.experts, scope.hidden_size, self.bias)
        scope.shared.rounder.note_router(x, weights)
        logits = scope.float_linear("router", x, weights)
        scope = scope.within("router")
        if self.bias:
            bias = scope.constant("bias", scope.floats(f"{self.module}.bias", self.experts), is_added=True)
            logits = scope.op("Add", logits, bias)
        return self.choose(scope, logits)

    def choose(self, scope: Scope, logits: str) -> Routing:
        logits = scope.reshaped(logits, -1, self.experts)
        # ONNX Runtime's CPU kernel normalizes the weights that it computes, whatever it is told, but not given ones.
        return Routing(logits, "" if self.normalize else scope.op("Softmax", logits, axis=-1))


@dataclass(frozen=True)
class GroupRouter(Router):
    """By each logit's sigmoid. A bias counts for the choice alone, which may be limited to the best groups."""

    choice_bias: str | None = "gate.e_score_correction_bias"
    groups: int = 1
    chosen_groups: int = 1
    best_of_group: int = 2  # How many of a group's experts make its score.

    def choose(self, scope: Scope, logits: str) -> Routing:
        weights = "" if self.normalize else scope.op("Sigmoid", scope.reshaped(logits, -1, self.experts))
        return Routing(self.scores(scope, logits), weights)

    def scores(self, scope: Scope, logits: str) -> str:
        """The logarithm of the chosen experts' sigmoids, and far less for the others."""
        bias: Floats = np.zeros(self.experts, np.float32)
        if self.choice_bias:
            bias = scope.floats(self.choice_bias, self.experts)
        return scope.op(
            "com.microsoft.MoEGroupRouter",
            logits,
            scope.f32_constant("choice_bias", bias),
            top_k=self.chosen,
            n_group=self.groups,
            topk_group=self.chosen_groups,
            group_topk=self.best_of_group,
        )
