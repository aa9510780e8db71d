//! What a checked node asks a back end to compute. No ONNX attribute or layout survives to here.

use crate::float::Float;

/// The most experts that a node may have.
pub const MAX_EXPERTS: usize = 4096;
/// The most experts that one token may choose.
pub const MAX_TOP_K: usize = 64;
/// The most input or output channels of one weight matrix.
pub const MAX_WIDTH: usize = 1 << 24;

/// `y[rows, n] = x[rows, k] * W^T + bias`. Both sizes are at least 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dense {
    pub float: Float,
    pub n: usize,
    pub k: usize,
    /// `accuracy_level=4`: a back end may quantize activations to int8.
    pub int8_activations: bool,
}

/// `y = sum over the chosen experts e of weight(e) * FC2_e(activation(FC1_e(x)))`. Every size is at least 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Moe {
    pub float: Float,
    pub experts: usize,
    pub hidden: usize,
    pub inter: usize,
    pub top_k: usize,
    pub routing: Routing,
    pub activation: Activation,
    /// `accuracy_level=4`: a back end may quantize activations to int8.
    pub int8_activations: bool,
    pub shared: Shared,
}

impl Moe {
    /// How many experts a token goes through.
    pub const fn ranks(&self) -> usize {
        self.top_k + self.shared.experts
    }

    pub const fn all_experts(&self) -> usize {
        self.experts + self.shared.experts
    }
}

/// Experts that every token goes through. They have no logits, and their weights follow the others'.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shared {
    pub experts: usize,
    /// Of each. A run that has shared logits multiplies it by their sigmoid.
    pub weight: f32,
}

impl Shared {
    pub const NONE: Self = Self { experts: 0, weight: 0.0 };
}

/// How the `top_k` largest logits become weights.
///
/// In every mode ties go to the lower index, and a NaN logit makes that token's whole output NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// Softmax over all experts or, with `normalize`, over the chosen ones.
    Softmax { normalize: bool },
    /// Gathered from the `router_weights` input; with `normalize`, divided by their sum.
    Given { normalize: bool },
    /// Phi-MoE's rule. Each of the two picks, with logit `m`, gets its softmax share among the experts `j`
    /// with `m - l_j <= 0.02 * max(|l_j|, m)`; the first pick is left out of the second round.
    SparseMixer,
    /// Chooses by `sigmoid(logit) + bias` instead. The weights are the sigmoids, at least 1e-20, divided by their sum.
    Sigmoid,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Function {
    Identity,
    Relu,
    /// `relu(x)` squared.
    Relu2,
    /// `x * sigmoid(alpha * x)`.
    Silu {
        alpha: f32,
    },
    /// The tanh form.
    Gelu,
}

/// `function(x)` or, with a gate, the product that [`Gate`] describes. NaN passes through every step.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Activation {
    pub function: Function,
    pub gate: Option<Gate>,
}

impl Activation {
    pub const fn inputs_per_value(&self) -> usize {
        if self.gate.is_some() { 2 } else { 1 }
    }
}

/// `min(function(min(gate, gate_limit)), activated_limit) * (clamp(up, -up_limit, up_limit) + beta)`.
///
/// FC1 then has `2 * inter` channels that alternate gate, up. An absent limit is infinity.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gate {
    pub gate_limit: f32,
    pub activated_limit: f32,
    pub up_limit: f32,
    pub beta: f32,
}

impl Gate {
    /// `function(gate) * up`.
    pub const PLAIN: Self =
        Self { gate_limit: f32::INFINITY, activated_limit: f32::INFINITY, up_limit: f32::INFINITY, beta: 0.0 };
}

/// What becomes of a GEMM's sums once they have their biases: a product with `factor`, then the activation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Finish {
    pub factor: f32,
    pub activation: Activation,
}

impl Finish {
    pub const NONE: Self = Self { factor: 1.0, activation: Activation { function: Function::Identity, gate: None } };
}
