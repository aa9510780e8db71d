//! The inputs and the attributes of the operators that have packed weights.

use super::{check_quantized, matmul};
use crate::ops::schema::Schema;

const DENSE: &[&str] = &["K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"];
const MIXTURE: &[&str] = &[
    "k",
    "activation_type",
    "activation_alpha",
    "activation_beta",
    "normalize_routing_weights",
    "use_sparse_mixer",
    "swiglu_fusion",
    "swiglu_limit",
    "swiglu_limit_after_activation",
];
const QUANTIZED_MIXTURE: &[&str] = &[
    "quant_type",
    "expert_weight_bits",
    "fc1_expert_weight_bits",
    "fc2_expert_weight_bits",
    "fc3_expert_weight_bits",
    "block_size",
    "weights_prepacked",
    "accuracy_level",
];

#[rustfmt::skip]
const QMOE_INPUTS: &[&str] = &[
    "input", "router_probs",
    "fc1_experts_weights", "fc1_scales", "fc1_experts_bias",
    "fc2_experts_weights", "fc2_scales", "fc2_experts_bias",
    "fc3_experts_weights", "fc3_scales", "fc3_experts_bias",
    "fc1_zero_points", "fc2_zero_points", "fc3_zero_points",
    "router_weights",
    "fc1_global_scale", "fc2_global_scale",
    "fc1_act_scale", "fc2_act_scale", "fc1_act_block_scale", "fc2_act_block_scale",
];
const MOE_INPUTS: &[&str] = &[
    "input",
    "router_probs",
    "fc1_experts_weights",
    "fc1_experts_bias",
    "fc2_experts_weights",
    "fc2_experts_bias",
    "fc3_experts_weights",
    "fc3_experts_bias",
];

pub const MATMUL_NBITS: Schema = Schema {
    activations: Some(&[0]),
    attributes: &[DENSE],
    ..Schema::microsoft(&["A", "B", "scales", "zero_points", "g_idx", "bias"], check_quantized)
};
pub const QMOE: Schema = Schema {
    activations: Some(&[0, 1, 14]),
    attributes: &[MIXTURE, QUANTIZED_MIXTURE],
    ..Schema::microsoft(QMOE_INPUTS, check_quantized)
};
pub const MOE: Schema =
    Schema { activations: Some(&[0, 1]), attributes: &[MIXTURE], ..Schema::microsoft(MOE_INPUTS, check_quantized) };
pub const MATMUL: Schema = Schema { activations: Some(&[0]), ..Schema::onnx(1..=13, &["A", "B"], matmul::check) };
