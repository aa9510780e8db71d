//! `QMoE` and `MoE`: their attributes, routing and activation. `experts` checks their weights.

use super::checked::{count_rows, expect_routing};
use super::expert_format::{self, Quantization};
use super::experts::{self, Gating};
use crate::backend::LayerSpec;
use crate::error::{Error, Result};
use crate::ops::attributes::mismatch;
use crate::ops::shape::at_most;
use crate::ops::{Attributes, Element, Node, Op, Options};
use crate::problem::{self, Activation, Function, Gate, MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH, Routing, Shared};

const ACTIVATIONS: &[&str] = &["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"];

pub(super) struct Settings {
    top_k: usize,
    routing: Routing,
    function: Function,
    /// Applies if the weights turn out to be gated.
    gate: Gate,
    /// The arrangements of gate and up that the attributes allow. The weights' shapes fit at most one.
    gatings: Vec<Gating>,
    quantization: Option<Quantization>,
    /// A valid weight format whose shapes we cannot check.
    foreign_format: Option<String>,
    int8_activations: bool,
}

impl Settings {
    pub fn parse(node: &Node, options: &Options) -> Result<Self> {
        let attributes = &node.attributes;
        let top_k = attributes.size("k", Some(1))?;
        let activation = attributes.text_among("activation_type", "relu", ACTIVATIONS)?;
        let (function, gate) = parse_activation(attributes, activation)?;
        let (quantization, foreign_format) = match node.op {
            Op::QMoE => (Some(Quantization::parse(attributes, options)?), expert_format::foreign_format(node)?),
            _ => (None, None),
        };
        Ok(Self {
            top_k,
            routing: parse_routing(node, top_k)?,
            function,
            gate,
            gatings: parse_gatings(node, activation)?,
            quantization,
            foreign_format,
            int8_activations: attributes.allow_int8(options.accuracy_level)? && quantization.is_some(),
        })
    }
}

fn parse_routing(node: &Node, top_k: usize) -> Result<Routing> {
    let normalize = node.attributes.flag("normalize_routing_weights")?;
    match (node.attributes.flag("use_sparse_mixer")?, node.optional("router_weights")) {
        (false, None) => Ok(Routing::Softmax { normalize }),
        (false, Some(_)) => Ok(Routing::Given { normalize }),
        (true, _) if top_k != 2 => Err(mismatch("k", "2 with use_sparse_mixer", top_k)),
        (true, None) => Ok(Routing::SparseMixer),
        (true, Some(weights)) => Err(weights.mismatch("none with use_sparse_mixer", "one")),
    }
}

fn parse_activation(attributes: &Attributes, activation: &str) -> Result<(Function, Gate)> {
    let limit_after = attributes.flag("swiglu_limit_after_activation")?;
    let function = match activation {
        "swiglu" => return parse_swiglu(attributes, limit_after),
        _ if limit_after => {
            return Err(mismatch("activation_type", "swiglu with swiglu_limit_after_activation", activation));
        }
        "relu" => Function::Relu,
        "relu2" => Function::Relu2,
        "gelu" | "geglu" => Function::Gelu,
        "silu" => Function::Silu { alpha: 1.0 },
        _ => Function::Identity,
    };
    Ok((function, Gate::PLAIN))
}

fn parse_swiglu(attributes: &Attributes, limit_after: bool) -> Result<(Function, Gate)> {
    let finite = |name, default| match attributes.float(name, default)? {
        value if value.is_finite() => Ok(value),
        value => Err(mismatch(name, "a finite number", value)),
    };
    let limit = attributes.float("swiglu_limit", f32::INFINITY)?;
    if limit < 0.0 {
        return Err(mismatch("swiglu_limit", "at least 0", limit));
    }
    let (gate_limit, activated_limit) = if limit_after { (f32::INFINITY, limit) } else { (limit, f32::INFINITY) };
    let gate = Gate { gate_limit, activated_limit, up_limit: limit, beta: finite("activation_beta", 0.0)? };
    Ok((Function::Silu { alpha: finite("activation_alpha", 1.0)? }, gate))
}

fn parse_gatings(node: &Node, activation: &str) -> Result<Vec<Gating>> {
    let fusion = node.attributes.int_among("swiglu_fusion", 0, &[0, 1, 2])?;
    let fused = if fusion == 2 { Gating::Halves } else { Gating::Interleaved };
    match (node.optional("fc3_experts_weights"), activation, fusion) {
        (Some(fc3), "swiglu" | "geglu", 1 | 2) => {
            Err(fc3.mismatch(format_args!("none with swiglu_fusion {fusion}"), "one"))
        }
        (Some(_), ..) => Ok(vec![Gating::Separate]),
        (None, "geglu", 0) => Err(mismatch("swiglu_fusion", "1 or 2 with geglu", fusion)),
        // Early gpt-oss exports interleave gate and up without saying so.
        (None, "swiglu" | "geglu", _) => Ok(vec![fused]),
        (None, _, 0) => Ok(vec![Gating::None]),
        (None, ..) => Ok(vec![Gating::None, fused]),
    }
}

pub(super) fn check<'a>(node: &'a Node, options: &Options) -> Result<Option<LayerSpec<'a>>> {
    let settings = Settings::parse(node, options)?;
    let Settings { top_k, routing, function, gate, quantization, int8_activations, .. } = settings;
    let x = node.required("input")?;
    let float = x.floats()?.kind;
    let logits = node.required("router_probs")?;
    if let Some(experts) = experts::count(node)?.filter(|&experts| top_k > experts) {
        return Err(mismatch("k", format_args!("at most the {experts} experts of fc1_experts_weights"), top_k));
    }
    if let Some(reason) = settings.foreign_format {
        return Err(Error::Unsupported(reason));
    }
    let Some(layout) = experts::find_layout(node, &settings.gatings, quantization)? else {
        return at_most("k", top_k, MAX_TOP_K).map(|()| None);
    };
    let experts::Layout { experts, hidden, inter, gating, .. } = layout;
    let tokens = count_rows(x, hidden)?;
    for input in [Some(logits), node.optional("router_weights")].into_iter().flatten() {
        expect_routing(input, Element::Float(float), tokens, experts)?;
    }
    let (fc1, fc2) = layout.projections(node)?;
    at_most("k", top_k, MAX_TOP_K)?;
    at_most("the number of experts", experts, MAX_EXPERTS)?;
    at_most("the hidden size", hidden, MAX_WIDTH)?;
    at_most("the width of FC1", fc1.channels(), MAX_WIDTH)?;
    at_most("block_size", quantization.and_then(|quantization| quantization.block).unwrap_or(0), MAX_WIDTH)?;
    let activation = Activation { function, gate: (gating != Gating::None).then_some(gate) };
    let problem = problem::Moe {
        float,
        experts,
        hidden,
        inter,
        top_k,
        routing,
        activation,
        int8_activations,
        shared: Shared::NONE,
    };
    Ok(Some(LayerSpec::Moe(problem, fc1, fc2)))
}
