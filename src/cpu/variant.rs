//! The kernel sets, one per instruction set. All read the same weights and activations.

use std::sync::LazyLock;

use super::gemm::{self, fused, portable};
#[cfg(target_arch = "x86_64")]
use super::isa::{Avx2, Avx512, Avx512Vnni, AvxVnni};
use super::isa::{Isa, Portable};
#[cfg(target_arch = "aarch64")]
use super::isa::{Neon, NeonI8mm};
use super::kernels::int16;
use super::rows::{F32Run, Int8Run};
use super::tile::Product;
use super::{activation, convert};
use crate::float::Float;
use crate::problem::Activation;

#[derive(Debug)]
pub struct Variant {
    pub name: &'static str,
    /// Adds a product to its sums.
    pub multiply_f32: fn(&Product<F32Run>, &mut [f32]),
    /// The same, for quantized weights only.
    pub multiply_int8: fn(&Product<Int8Run>, &mut [f32]),
    pub quantize: fn(&[F32Run], &mut [Int8Run]),
    pub attend_int16: Option<int16::Attend>,
    /// For the other kernels; see [`with_lanes`].
    pub lanes: fn() -> AnyLanes,
}

/// One of the implementations of [`Lanes`].
#[derive(Clone, Copy)]
pub enum AnyLanes {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// Evaluates `$body` with the variant's [`Lanes`] as `$v`. It is compiled once for each instruction set.
macro_rules! with_lanes {
    ($variant:expr, $v:ident => $body:expr) => {{
        use $crate::cpu::isa::Lanes;
        use $crate::cpu::variant::AnyLanes;
        match ($variant.lanes)() {
            AnyLanes::Portable($v) => Lanes::enter(
                $v,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            AnyLanes::Avx2($v) => Lanes::enter(
                $v,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            AnyLanes::Avx512($v) => Lanes::enter(
                $v,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            AnyLanes::Neon($v) => Lanes::enter(
                $v,
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(super) use with_lanes;

impl Variant {
    /// As [`activation::apply`].
    pub fn activate(&self, activation: &Activation, sums: &[f32], out: &mut [f32]) {
        with_lanes!(self, _v => activation::apply(activation, sums, out));
    }

    /// As [`convert::widen`].
    pub fn widen(&self, float: Float, bytes: &[u8], out: &mut [f32]) {
        with_lanes!(self, v => convert::widen(v, float, bytes, out));
    }

    /// As [`convert::narrow`].
    pub fn narrow(&self, float: Float, values: &[f32], out: &mut [u8]) {
        with_lanes!(self, v => convert::narrow(v, float, values, out));
    }
}

static PORTABLE: Variant = Variant {
    name: "portable",
    multiply_f32: portable::multiply_f32,
    multiply_int8: portable::multiply_int8,
    quantize: portable::quantize,
    attend_int16: None,
    lanes: || AnyLanes::Portable(Portable),
};

static FUSED: Variant = Variant { multiply_f32: fused::multiply_f32, multiply_int8: fused::multiply_int8, ..PORTABLE };

/// The variant of `$isa` if this CPU runs it. Its vectors are the `$lanes` of [`AnyLanes`]. `int16` adds that attention.
macro_rules! detected {
    ($isa:ty, $lanes:ident $(, $int16:ident)?) => {{
        fn isa() -> $isa {
            *ISA.as_ref().expect("a variant is offered only where it runs")
        }
        static ISA: LazyLock<Option<$isa>> = LazyLock::new(<$isa>::detect);
        static VARIANT: Variant = Variant {
            name: <$isa>::NAME,
            multiply_f32: |product, sums| gemm::float::multiply(isa().vectors(), product, sums),
            multiply_int8: |product, sums| gemm::int8::multiply(isa(), product, sums),
            quantize: |values, out| gemm::int8::quantize(isa(), values, out),
            attend_int16: [$(Some::<int16::Attend>(|piece, codes, scratch, partials| $int16::attend(isa(), piece, codes, scratch, partials)),)? None][0],
            lanes: || AnyLanes::$lanes(isa().vectors()),
        };
        ISA.map(|_| &VARIANT)
    }};
}

/// Those that this CPU runs, slowest first.
fn available() -> impl Iterator<Item = &'static Variant> {
    let variants = [
        Some(&PORTABLE),
        #[cfg(target_arch = "x86_64")]
        detected!(Avx2, Avx2),
        #[cfg(target_arch = "x86_64")]
        detected!(AvxVnni, Avx2, int16),
        #[cfg(target_arch = "x86_64")]
        detected!(Avx512, Avx512),
        #[cfg(target_arch = "x86_64")]
        detected!(Avx512Vnni, Avx512, int16),
        #[cfg(target_arch = "aarch64")]
        detected!(Neon, Neon),
        #[cfg(target_arch = "aarch64")]
        detected!(NeonI8mm, Neon),
    ];
    variants.into_iter().flatten()
}

/// The names of the variants that this CPU runs.
pub fn variant_names() -> Vec<String> {
    available().map(|variant| variant.name.to_owned()).collect()
}

/// The first of `forced` that is ours, else the fastest.
pub fn choose(forced: &[String]) -> &'static Variant {
    let named = forced.iter().find_map(|name| available().find(|variant| variant.name == name));
    named.or_else(|| available().last()).unwrap_or(&PORTABLE)
}

/// The same, but a portable one that rounds as the others do, though it may take longer.
pub fn choose_fused(forced: &[String]) -> &'static Variant {
    let variant = choose(forced);
    if variant.name == PORTABLE.name { &FUSED } else { variant }
}
