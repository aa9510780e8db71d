//! Float arithmetic in plain Rust, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{Halves, LANES, Lanes};

type Floats = [f32; LANES];

#[derive(Clone, Copy)]
pub struct Portable;

impl Lanes for Portable {
    type Floats = Floats;
    const WIDE_TILE: usize = 1;

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline]
    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] - b[lane])
    }

    #[inline]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline]
    fn larger(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline]
    fn bits_to_exponent(self, floats: Floats) -> Floats {
        floats.map(|float| f32::from_bits(float.to_bits() << 23))
    }

    fn sum_each(self, vectors: &[Floats; LANES]) -> Floats {
        vectors.map(|vector| vector.iter().sum())
    }

    fn widen_f16(self, halves: Halves) -> Floats {
        cast::<_, [u16; LANES]>(halves).map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline]
    fn widen_bf16(self, halves: Halves) -> Floats {
        cast::<_, [u16; LANES]>(halves).map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    fn narrow_f16(self, floats: Floats) -> Halves {
        cast(floats.map(|float| f16::from_f32(float).to_bits()))
    }
}
