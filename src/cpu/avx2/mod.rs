//! Kernels for x86-64 with AVX2, FMA and F16C. A panel is two vectors wide.
#![allow(unsafe_code)]

mod float;
mod int8;
mod panel;

use super::activation;
use super::variant::Variant;
use crate::problem::Activation;

/// The only way to the kernels, so that they run only where the CPU has their instructions.
pub fn detect() -> Option<&'static Variant> {
    static VARIANT: Variant = Variant {
        name: "avx2",
        // SAFETY: the features are checked below.
        multiply_f32: |product, sums| unsafe { float::multiply(product, sums) },
        // SAFETY: as above.
        multiply_int8: |product, sums| unsafe { int8::multiply(product, sums) },
        // SAFETY: as above.
        quantize: |values| unsafe { int8::quantize(values) },
        // SAFETY: as above.
        activate: |activation, sums, out| unsafe { activate(activation, sums, out) },
    };
    let runs = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    runs.then_some(&VARIANT)
}

#[target_feature(enable = "avx2,fma,f16c")]
fn activate(activation: &Activation, sums: &[f32], out: &mut [f32]) {
    activation::apply(activation, sums, out);
}
