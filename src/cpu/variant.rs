//! The kernel sets, one per instruction set. All read the same weights and activations.

use super::portable;
use super::rows::{F32Run, Int8Run};
use super::tile::Product;
use crate::problem::Activation;

#[derive(Debug)]
pub struct Variant {
    pub name: &'static str,
    /// Adds a product to its sums.
    pub multiply_f32: fn(&Product<F32Run>, &mut [f32]),
    /// The same, for quantized weights only.
    pub multiply_int8: fn(&Product<Int8Run>, &mut [f32]),
    pub quantize: fn(&[F32Run], &mut [Int8Run]),
    /// As [`super::activation::apply`].
    pub activate: fn(&Activation, &[f32], &mut [f32]),
}

/// Those that this CPU runs, slowest first.
fn available() -> impl Iterator<Item = &'static Variant> {
    let variants = std::iter::once(&portable::VARIANT);
    #[cfg(target_arch = "x86_64")]
    let variants = variants.chain(super::x86::available());
    variants
}

/// The names of the variants that this CPU runs.
pub fn variant_names() -> Vec<String> {
    available().map(|variant| variant.name.to_owned()).collect()
}

/// The first of `forced` that is ours, else the fastest.
pub fn choose(forced: &[String]) -> &'static Variant {
    let named = forced.iter().find_map(|name| available().find(|variant| variant.name == name));
    named.or_else(|| available().last()).unwrap_or(&portable::VARIANT)
}
