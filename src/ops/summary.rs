//! How a node was understood, as `key=value` pairs for the log. `nibble inspect` reads them.

use super::Element;
use super::checked::Checked;
use crate::quant::{Format, Projection};

pub(super) fn summarize(checked: &Checked) -> String {
    let (float, int8_activations, sizes, weights) = match checked {
        Checked::Dense(dense, weights) => {
            (dense.float, dense.int8_activations, format!("n={} k={}", dense.n, dense.k), weights)
        }
        Checked::Moe(moe, fc1, _) => {
            let sizes =
                format!("experts={} top_k={} hidden={} inter={}", moe.experts, moe.top_k, moe.hidden, moe.inter);
            (moe.float, moe.int8_activations, format!("{sizes} gated={}", moe.activation.gate.is_some()), fc1)
        }
    };
    let (element, bias) = (Element::Float(float), weights.has_bias());
    format!("type={element} {sizes} {} bias={bias} int8_activations={int8_activations}", storage(weights))
}

/// A block of 0 is a whole channel.
fn storage(weights: &Projection) -> String {
    let layout = format!("layout={:?}", weights.order()).to_lowercase();
    match weights.format() {
        Format::Float(_) => layout,
        Format::Int(int) => {
            format!("bits={} block={} zero_points={} {layout}", int.bits.count(), int.block.unwrap_or(0), int.has_zeros)
        }
    }
}
