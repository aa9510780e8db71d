"""A feed-forward network that every token goes through."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ..headroom import MLP_HEADROOM
from ..scope import Scope

# As QMoE names them. The last has no gate.
Activation = Literal["swiglu", "geglu", "relu2"]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Mlp:
    module: str
    width: int
    activation: Activation = "swiglu"
    # Gate, up and down. Where the first two are one module, that has the gate's rows first.
    projections: tuple[str, str, str] = PROJECTIONS
    bias: bool = False

    def build(self, scope: Scope, x: str) -> str:
        scope, (gate, up, down) = scope.within("mlp", self.module).of_mlp(), self.projections
        width, hidden = self.width, scope.hidden_size
        room = MLP_HEADROOM if scope.graph.float_type == np.float16 else 1
        if self.activation == "relu2":
            matrix = scope.matrix(up, width, hidden, self.bias).scaled(room**-0.5)
            x = scope.op("Relu", scope.linear("up_proj", x, matrix))
            x = scope.op("Mul", x, x)
        else:
            if gate == up:
                matrices = scope.matrix(gate, 2 * width, hidden, self.bias).parts(2)
            else:
                matrices = [scope.matrix(module, width, hidden, self.bias) for module in (gate, up)]
            gates, ups = (
                scope.linear("gate_proj", x, matrices[0]),
                scope.linear("up_proj", x, matrices[1].scaled(1 / room)),
            )
            gates = scope.silu(gates) if self.activation == "swiglu" else scope.op("Gelu", gates, approximate="tanh")
            x = scope.op("Mul", gates, ups)
        matrix = scope.matrix(down, hidden, width, self.bias)
        return scope.linear("down_proj", x, replace(matrix.scaled(room), bias=matrix.bias))
