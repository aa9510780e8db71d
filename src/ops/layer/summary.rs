//! How a node was understood, as `key=value` pairs for the log. `nibble inspect` reads them.

use crate::backend::LayerSpec;
use crate::ops::Element;
use crate::quant::native::{ScaleType, ZeroType};
use crate::quant::{Format, Projection};

pub(super) fn summarize(checked: &LayerSpec) -> String {
    let (float, int8_activations, sizes, weights) = match checked {
        LayerSpec::Dense(dense, weights) => {
            (dense.float, dense.int8_activations, format!("n={} k={}", dense.n, dense.k), weights)
        }
        LayerSpec::Moe(moe, fc1, _) => {
            let sizes =
                format!("experts={} top_k={} hidden={} inter={}", moe.experts, moe.top_k, moe.hidden, moe.inter);
            (moe.float, moe.int8_activations, format!("{sizes} gated={}", moe.activation.gate.is_some()), fc1)
        }
    };
    let (element, bias) = (Element::Float(float), weights.has_bias());
    format!("type={element} {sizes} {} bias={bias} int8_activations={int8_activations}", storage(weights))
}

/// The format in the file. A block of 0 is a whole channel.
fn storage(weights: &Projection) -> String {
    let layout = weights.order().map_or("transposed".into(), |order| format!("{order:?}").to_lowercase());
    let (bits, block, has_zeros, extras) = match (weights.native(), weights.format()) {
        (None, Format::Float(_)) => return format!("layout={layout}"),
        (None, Format::Int(int)) => (int.code.bits(), int.block, int.has_zeros, String::new()),
        (Some(native), _) => {
            let extras = [
                (native.scale_type == ScaleType::E8m0, " format=mxfp4"),
                (native.scale_type == ScaleType::E4m3, " format=nvfp4"),
                (native.zeros == ZeroType::Float, " float_zero_points=true"),
                (native.shuffled, " g_idx=true"),
            ];
            let extras = extras.into_iter().filter_map(|(applies, pair)| applies.then_some(pair)).collect();
            (native.code.bits(), native.block, native.zeros != ZeroType::None, extras)
        }
    };
    format!("bits={bits} block={} zero_points={has_zeros} layout={layout}{extras}", block.unwrap_or(0))
}
