"""A feed-forward network that every token goes through."""

from dataclasses import dataclass
from typing import Literal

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
        scope, (gate, up, down) = scope.within("mlp", self.module), self.projections
        width, hidden = self.width, scope.hidden_size
        if self.activation == "relu2":
            x = scope.op("Relu", scope.linear("up_proj", x, scope.matrix(up, width, hidden, self.bias)))
            x = scope.op("Mul", x, x)
        else:
            if gate == up:
                matrices = scope.matrix(gate, 2 * width, hidden, self.bias).parts(2)
            else:
                matrices = [scope.matrix(module, width, hidden, self.bias) for module in (gate, up)]
            gates, ups = scope.linear("gate_proj", x, matrices[0]), scope.linear("up_proj", x, matrices[1])
            gates = scope.silu(gates) if self.activation == "swiglu" else scope.op("Gelu", gates, approximate="tanh")
            x = scope.op("Mul", gates, ups)
        return scope.linear("down_proj", x, scope.matrix(down, hidden, width, self.bias))
