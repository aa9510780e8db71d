"""A mixture of experts."""

from dataclasses import dataclass
from typing import Any

from ..matrix import Matrix, alternated, joined
from ..scope import Scope
from .mlp import PROJECTIONS, Activation, Mlp
from .routers import Router, Routing


@dataclass(frozen=True)
class Experts:
    """Each has modules of its own under `experts.N`, unless they are stacked as transformers holds them."""

    width: int
    activation: Activation = "swiglu"
    projections: tuple[str, str, str] = PROJECTIONS

    def build(self, scope: Scope, x: str, size: int, router: Router, routing: Routing) -> str:
        first, second = self.read(scope, router.experts, size)
        projections = {f"{scope.name}/gate_up_proj": first, f"{scope.name}/down_proj": second}
        node: dict[str, Any] = {
            "k": router.chosen,
            "normalize_routing_weights": int(router.normalize),
            "use_sparse_mixer": 0,
        }
        node |= self.attributes()
        stored = scope.shared.rounder.store_experts(scope.graph, projections, x, routing, node)
        return scope.op("com.microsoft.QMoE", x, routing.scores, *stored.inputs, **(node | stored.attributes))

    def attributes(self) -> dict[str, Any]:
        swiglu = {"activation_alpha": 1.0, "activation_beta": 0.0} if self.activation == "swiglu" else {}
        return {"activation_type": self.activation, "swiglu_fusion": int(self.activation != "relu2"), **swiglu}

    def read(self, scope: Scope, count: int, size: int) -> tuple[list[Matrix], list[Matrix]]:
        """Both layers of all experts. In the first, any gate and up rows alternate, gate first."""
        is_gated, weights = self.activation != "relu2", scope.weights
        stacks = [scope.tensor(f"experts.{name}") for name in ("gate_up_proj" if is_gated else "up_proj", "down_proj")]
        if any(map(weights.has, stacks)):
            first = weights.stacked(stacks[0], count, self.width * (1 + is_gated), size)
            second = weights.stacked(stacks[1], count, size, self.width)
        else:
            *halves, down = self.projections if is_gated else self.projections[1:]
            first = [joined([scope.matrix(f"experts.{i}.{x}", self.width, size) for x in halves]) for i in range(count)]
            second = [scope.matrix(f"experts.{i}.{down}", size, self.width) for i in range(count)]
        return list(map(alternated, first)) if is_gated else first, second


@dataclass(frozen=True)
class Bottleneck:
    """Projections to and from the narrower vectors that the experts work on."""

    size: int
    modules: tuple[str, str]
    bias: bool


@dataclass(frozen=True)
class Mixture:
    module: str
    router: Router
    experts: Experts
    factor: float = 1.0  # On the routed experts' sum.
    shared: Mlp | None = None
    shared_gate: str | None = None  # The module whose sigmoid multiplies the shared expert.
    bottleneck: Bottleneck | None = None

    def build(self, scope: Scope, x: str) -> str:
        own = scope.within("moe", self.module).of_mlp()
        y = self._routed(own, x)
        if self.shared is None:
            return y
        shared = self.shared.build(scope, x)  # Its module is named from the layer, since it may lie beside the mixture.
        if self.shared_gate is None:
            return own.op("Add", y, shared)
        gate = own.float_linear("shared_gate", x, own.dense(self.shared_gate, 1, scope.hidden_size))
        return own.op("com.microsoft.GatedAdd", y, shared, own.op("Sigmoid", gate))

    def _routed(self, scope: Scope, x: str) -> str:
        routing, neck, hidden = self.router.route(scope, x), self.bottleneck, scope.hidden_size
        if neck:
            x = scope.linear("narrow", x, scope.matrix(neck.modules[0], neck.size, hidden, neck.bias))
        x = scope.scaled(self.experts.build(scope, x, neck.size if neck else hidden, self.router, routing), self.factor)
        return scope.linear("widen", x, scope.matrix(neck.modules[1], hidden, neck.size, neck.bias)) if neck else x
