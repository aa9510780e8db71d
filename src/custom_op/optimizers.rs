//! Keeps the runtime's optimizers from breaking a model that does not import `com.microsoft`.
//!
//! Once a library has registered that domain, the runtime gives such a model opset 1000 of it, at which it finds none
//! of its own operators. An optimizer that adds one then fails the load. A library cannot see the model, so these
//! optimizers are off for every session that has our custom ops, unless its caller has a list of their own.

use crate::error::Result;
use crate::ort::{Api, c_string, call, fetch, sys};

const KEY: &str = "optimization.disable_specified_optimizers";

/// Those that make the domain's nodes out of plain ONNX ones. The one that makes `MatMulNBits` stays on.
#[rustfmt::skip]
const OPTIMIZERS: &[&str] = &[
    "AttentionFusion", "BiasDropoutFusion", "BiasGeluFusion", "BiasSoftmaxFusion", "ConvActivationFusion",
    "ConvAddActivationFusion", "DynamicQuantizeMatMulFusion", "EmbedLayerNormFusion", "FastGeluFusion",
    "GeluApproximation", "GeluFusionL2", "GemmActivationFusion", "MatMulActivationFusion", "MatMulIntegerToFloatFusion",
    "MatMulScaleFusion", "MatmulTransposeFusion", "NhwcTransformer", "QuickGeluFusion", "SkipLayerNormFusion",
    "SwiGluFusion",
];

/// # Safety
/// `options` is live.
pub(super) unsafe fn disable_those_that_add_the_domain(api: Api, options: *mut sys::OrtSessionOptions) -> Result<()> {
    let (key, names) = (c_string(KEY), c_string(&OPTIMIZERS.join(";")));
    // SAFETY: the caller's promise; the strings are copied.
    unsafe {
        if fetch!(api, HasSessionConfigEntry(options, key.as_ptr()))? == 0 {
            call!(api, AddSessionConfigEntry(options, key.as_ptr(), names.as_ptr()))?;
        }
    }
    Ok(())
}
