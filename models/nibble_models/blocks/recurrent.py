"""Blocks that carry a state of fixed size from one token to the next."""

from dataclasses import dataclass

import numpy as np

from ..matrix import Matrix, by_group
from ..quantized import Floats
from ..scope import Scope


@dataclass(frozen=True)
class GatedDelta:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    epsilon: float
    grouped_by_key_head: bool = False  # It has in_proj_qkvz and in_proj_ba, whose rows go key head by key head.

    def build(self, scope: Scope, x: str) -> str:
        scope, heads = scope.within("linear_attn", "linear_attn"), self.value_heads
        qkv_matrix, gate_matrix, rates = self._projections(scope)
        qkv, gate = scope.linears("in_proj", x, [qkv_matrix, gate_matrix])
        beta, decay = scope.split(scope.float_linear("in_proj_ba", x, rates), [heads, heads])
        qkv = _convolved(scope, qkv, "conv1d", qkv_matrix.shape[0], self.taps, bias=False, activation="silu")
        keys, size = self.key_heads * self.key_size, heads * self.value_size
        query, key, value = scope.split(qkv, [keys, keys, size])
        query, key = (
            self._of_length_one(scope.within("q_norm"), query),
            self._of_length_one(scope.within("k_norm"), key),
        )
        value = scope.as_channels(value, heads, self.value_size)
        past, present = scope.state("recurrent", heads, self.value_size, self.key_size)
        x = scope.stateful_op(
            "com.microsoft.GatedDeltaNet",
            [query, key, value, "", decay, beta, past, *_decay_constants(scope, heads)],
            [present],
            update_rule="gated_delta",
            gate_activation="softplus",
            beta_activation="sigmoid",
        )
        gain = scope.constant("norm.weight", scope.weights.factors(scope.tensor("norm.weight"), self.value_size))
        x = scope.op("com.microsoft.GatedRMSNorm", scope.as_channels(x, size), gain, gate, epsilon=self.epsilon)
        return scope.linear("out_proj", x, scope.matrix("out_proj", scope.hidden_size, size))

    def _of_length_one(self, scope: Scope, x: str) -> str:
        """The operator's own `qk_l2_norm` has 1e-12 under the root, where the model has 1e-6."""
        size = self.key_size
        return scope.rms_norm(
            scope.as_channels(x, self.key_heads, size), np.full(size, size**-0.5, np.float32), 1e-6 / size
        )

    def _projections(self, scope: Scope) -> tuple[Matrix, Matrix, Floats]:
        """Of queries, keys and values; of the gate; and of the rates of update and of decay, which are not rounded."""
        heads, hidden = self.value_heads, scope.hidden_size
        keys, values = self.key_heads * self.key_size, heads * self.value_size
        if not self.grouped_by_key_head:
            rates = np.concatenate([scope.dense(f"in_proj_{name}", heads, hidden) for name in "ba"])
            return scope.input_matrix("in_proj_qkv", 2 * keys + values), scope.input_matrix("in_proj_z", values), rates
        matrix, rates = (
            scope.input_matrix("in_proj_qkvz", 2 * (keys + values)),
            scope.dense("in_proj_ba", 2 * heads, hidden),
        )
        *qkv, gate = by_group(self.key_heads, [self.key_size] * 2 + [values // self.key_heads] * 2)
        order = np.concatenate(by_group(self.key_heads, [heads // self.key_heads] * 2))
        return matrix.rows(np.concatenate(qkv)), matrix.rows(gate), rates[order]


@dataclass(frozen=True)
class Mamba2:
    module: str
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    epsilon: float
    conv_bias: bool
    bias: bool

    def build(self, scope: Scope, x: str) -> str:
        scope, heads = scope.within("mamba", self.module), self.heads
        size, keys = heads * self.head_size, self.groups * self.state_size
        sizes = [size, size + 2 * keys, heads]
        x = scope.linear("in_proj", x, scope.input_matrix("in_proj", sum(sizes), self.bias))
        gate, x, step = scope.split(x, sizes)
        x = _convolved(scope, x, "conv1d", sizes[1], self.taps, self.conv_bias, activation="silu")
        x, key, query = scope.split(x, [size, keys, keys])
        x = scope.as_channels(self._scan(scope, x, key, query, step), size)
        x = self._normalized(scope.within("norm"), scope.op("Mul", x, scope.silu(gate)), size)
        return scope.linear("out_proj", x, scope.matrix("out_proj", scope.hidden_size, size, self.bias))

    def _scan(self, scope: Scope, x: str, key: str, query: str, step: str) -> str:
        """It is linear attention with a decay, whose values are the inputs times the time step."""
        heads = self.heads
        x = scope.as_channels(x, heads, self.head_size)
        key, query = (scope.as_channels(part, self.groups, self.state_size) for part in (key, query))
        bias = scope.constant("step_bias", scope.floats("dt_bias", heads), is_added=True)
        value = scope.op("Mul", x, scope.as_channels(scope.op("Softplus", scope.op("Add", step, bias)), heads, 1))
        past, present = scope.state("recurrent", heads, self.head_size, self.state_size)
        y = scope.stateful_op(
            "com.microsoft.GatedDeltaNet",
            [query, key, value, "", step, "", past, *_decay_constants(scope, heads)],
            [present],
            update_rule="gated",
            gate_activation="softplus",
            scale=1.0,
        )
        return scope.op("Add", y, scope.op("Mul", x, scope.constant("D", scope.floats("D", heads)[:, None])))

    def _normalized(self, scope: Scope, x: str, size: int) -> str:
        gain = scope.weights.factors(scope.tensor("norm.weight"), size)
        if self.groups == 1:
            return scope.rms_norm(x, gain, self.epsilon)
        x = scope.rms_norm(x, np.ones(size // self.groups, np.float32), self.epsilon, size)
        return scope.op("Mul", x, scope.constant("gain", gain))


@dataclass(frozen=True)
class ShortConvolution:
    """`c * convolution(b * x)`, of three projections."""

    taps: int
    bias: bool

    def build(self, scope: Scope, x: str) -> str:
        scope, size = scope.within("conv", "conv"), scope.hidden_size
        b, c, x = scope.split(
            scope.linear("in_proj", x, scope.input_matrix("in_proj", 3 * size, self.bias)), [size] * 3
        )
        x = _convolved(scope, scope.op("Mul", b, x), "conv", size, self.taps, self.bias, activation="none")
        return scope.linear("out_proj", scope.op("Mul", c, x), scope.matrix("out_proj", size, size, self.bias))


def _convolved(scope: Scope, x: str, module: str, channels: int, taps: int, bias: bool, activation: str) -> str:
    scope = scope.within("conv1d", module)
    weight = scope.constant("weight", scope.floats("weight", channels, 1, taps))
    added = scope.constant("bias", scope.floats("bias", channels), is_added=True) if bias else ""
    past, present = scope.state("conv", taps - 1, channels)
    op = "com.microsoft.CausalConvWithState"
    return scope.stateful_op(op, [x, weight, added, past], [present], activation=activation, channels_last=1)


def _decay_constants(scope: Scope, heads: int) -> list[str]:
    return [scope.f32_constant(name, scope.floats(name, heads)) for name in ("A_log", "dt_bias")]
