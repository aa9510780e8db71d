//! Kernels for x86-64. They are written once, over [`Isa`], and compiled for each instruction set.
#![allow(unsafe_code)]

mod avx2;
mod avx512;
mod decode;
mod float;
mod int8;
mod isa;
mod read;
mod stream;
mod walk;

use super::activation;
use super::variant::Variant;
use avx2::{Avx2, AvxVnni};
use avx512::{Avx512, Avx512Vnni};
use isa::{Isa, Vectors};

/// The variants that this CPU runs, slowest first.
pub fn available() -> impl Iterator<Item = &'static Variant> {
    [variant::<Avx2>(), variant::<AvxVnni>(), variant::<Avx512>(), variant::<Avx512Vnni>()].into_iter().flatten()
}

fn variant<S: Isa>() -> Option<&'static Variant> {
    fn isa<S: Isa>() -> S {
        S::detect().expect("a variant is offered only where it runs")
    }
    let variant = &const {
        Variant {
            name: S::NAME,
            multiply_f32: |product, sums| float::multiply(isa::<S>().vectors(), product, sums),
            multiply_int8: |product, sums| int8::multiply(isa::<S>(), product, sums),
            quantize: |values, out| int8::quantize(isa::<S>(), values, out),
            activate: |activation, sums, out| {
                isa::<S>().vectors().enter(
                    #[inline(always)]
                    || activation::apply(activation, sums, out),
                );
            },
        }
    };
    S::detect().map(|_| variant)
}
