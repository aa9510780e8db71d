//! The nodes to which ONNX Runtime's own CPU kernels give a wrong answer, with no error. Such a node may not be declined.

use crate::ops::{Element, Node, Op, Options};
use crate::quant::Order;

const PREPACKED: &str = "would read its prepacked weights as raw ones";

/// What that kernel would do wrong.
pub fn misread(node: &Node, options: &Options) -> Option<&'static str> {
    match node.op {
        Op::MatMulNBits => dense(node),
        Op::QMoE => quantized_experts(node, options),
        Op::MoE => sparse_mixer(node),
        _ => None,
    }
}

fn int(node: &Node, name: &str, default: i64) -> i64 {
    node.attributes.int(name).ok().flatten().unwrap_or(default)
}

fn dense(node: &Node) -> Option<&'static str> {
    if int(node, "weight_prepacked", 0) != 0 {
        return Some(PREPACKED);
    }
    let has_packed_zeros = node.optional("zero_points").is_some_and(|zeros| zeros.input.element == Element::U8);
    let is_wrong = node.optional("g_idx").is_some() && (has_packed_zeros || int(node, "bits", 4) == 2);
    is_wrong.then_some("would misread g_idx beside packed zero points or 2-bit weights")
}

fn sparse_mixer(node: &Node) -> Option<&'static str> {
    (int(node, "use_sparse_mixer", 0) != 0).then_some("would ignore use_sparse_mixer")
}

fn quantized_experts(node: &Node, options: &Options) -> Option<&'static str> {
    let prepacked = int(node, "weights_prepacked", -1);
    let is_stated_cuda = prepacked > 0 || (prepacked < 0 && options.weights_layout == Some(Order::Sm80));
    let (is_cuda, honours_routing) = (has_cuda_shapes(node), expert_bits(node) == 3);
    // The kernel refuses the other formats by itself, and they stay free for a provider that runs them.
    match node.attributes.text_among("quant_type", "int", &["int", "fp4"]).ok()? {
        "fp4" => (prepacked > 0 && is_cuda != Some(false)).then_some("would read its prepacked weights along K"),
        _ if is_stated_cuda || is_cuda == Some(true) => Some(PREPACKED),
        _ if honours_routing => None,
        _ if int(node, "normalize_routing_weights", 0) == 0 && node.optional("router_weights").is_none() => {
            Some("would ignore normalize_routing_weights=0")
        }
        _ => sparse_mixer(node),
    }
}

fn expert_bits(node: &Node) -> i64 {
    int(node, "fc1_expert_weight_bits", int(node, "expert_weight_bits", 4))
}

/// Whether FC1 and FC2 are not `[E, N, K * bits / 8]`. `None` if their shapes are unknown.
fn has_cuda_shapes(node: &Node) -> Option<bool> {
    let (fc1, fc2) = (node.optional("fc1_experts_weights")?.dims()?, node.optional("fc2_experts_weights")?.dims()?);
    let hidden = *fc2.get(1)?;
    let row_bytes = hidden.checked_mul(expert_bits(node).try_into().ok()?)?.div_ceil(8);
    let width = node.optional("input")?.input.shape.as_ref().and_then(|shape| *shape.0.last()?);
    Some(*fc1.get(2)? != row_bytes || width.is_some_and(|width| width != hidden))
}
