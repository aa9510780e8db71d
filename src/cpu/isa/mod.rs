//! What the kernels need of an instruction set. A value of such a type proves that the CPU has it.
//!
//! Code that uses these operations must be `#[inline(always)]` up to a call of `enter`, closures included. Elsewhere it
//! is still correct, but each instruction becomes a call.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod float_mode;
mod hints;
mod macros;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::{Avx2, AvxVnni};
#[cfg(target_arch = "x86_64")]
pub use avx512::{Avx512, Avx512Vnni};
use bytemuck::{Pod, Zeroable, cast};
pub use float_mode::StandardFloats;
pub use hints::{Level, evict, is_intel, prefetch};
#[cfg(target_arch = "x86_64")]
use macros::pinned;
use macros::{enter, operations};
pub(super) use macros::{unrolled, with_constant};
#[cfg(target_arch = "aarch64")]
pub use neon::{Neon, NeonI8mm};
pub use portable::Portable;

use crate::quant::cpu::PANEL;

/// The floats in a vector, which may take several registers.
pub const LANES: usize = PANEL;

/// A vector in memory: one cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([f32; LANES]);

/// A vector of 16-bit floats.
pub type Halves = [u8; 2 * LANES];

/// Rows at a time of the kernels that decode weights in registers.
pub const DIRECT_ROWS: usize = 4;

/// The largest tile that fits the registers, and when to use which kernel.
pub struct Tiling {
    /// With more rows than this, weights are unpacked into the L1 cache first.
    pub direct_limit: usize,
    /// Rows and panels at a time of the kernel that reads unpacked weights.
    pub rows: usize,
    pub panels: usize,
}

/// Arithmetic on vectors of floats.
pub trait Lanes: Copy + 'static {
    type Floats: Pod;
    /// How many vectors wide a tile of four rows of sums can be: 4 or 1.
    const WIDE_TILE: usize;

    /// Runs `work` in a function of its own, compiled for these instructions.
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// It keeps a NaN in `b`. One in `a` may be dropped.
    fn larger(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Moves the lowest bits of each float into its exponent.
    fn bits_to_exponent(self, floats: Self::Floats) -> Self::Floats;
    /// Lane `i` is the sum of the lanes of `vectors[i]`.
    fn sum_each(self, vectors: &[Self::Floats; LANES]) -> Self::Floats;

    fn widen_f16(self, halves: Halves) -> Self::Floats;
    fn widen_bf16(self, halves: Halves) -> Self::Floats;
    fn narrow_f16(self, floats: Self::Floats) -> Halves;

    /// The sum of the lanes.
    #[inline(always)]
    fn total(self, floats: Self::Floats) -> f32 {
        fold_lanes(cast(floats), |a, b| a + b)
    }

    /// The largest lane.
    #[inline(always)]
    fn largest(self, floats: Self::Floats) -> f32 {
        fold_lanes(cast(floats), |a, b| if a > b { a } else { b })
    }
}

/// By halves, which compilers turn into vector instructions.
#[inline(always)]
fn fold_lanes(mut lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[half + lane]);
        }
    }
    lanes[0]
}

/// [`Lanes`] with what it takes to decode weights. A lane is a channel of a panel.
pub trait Vectors: Lanes {
    /// 32-bit integers.
    type Words: Pod;
    const F32_TILING: Tiling;
    /// Up to this many rows, and at least half of [`DIRECT_ROWS`], can keep two sums each while weights are decoded.
    const CHAINED_ROWS: usize;

    fn to_floats(self, words: Self::Words) -> Self::Floats;

    fn splat_word(self, word: i32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn max(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: usize) -> Self::Words;
    /// The lower 16 bits of each of `low`, under the upper 16 of `high`.
    fn join_halves(self, low: Self::Words, high: Self::Words) -> Self::Words;

    fn widen_u8(self, bytes: [u8; 16]) -> Self::Words;
    /// Each E4M3 value over 256. That is how its bits read at the low end of an f16's exponent, subnormals included.
    fn e4m3_as_f16(self, bytes: [u8; LANES]) -> Halves;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: [u8; 16], bytes: Self::Words) -> Self::Words;
    /// The entry of `table` for the lowest four bits of each word, where one instruction does that.
    #[inline(always)]
    fn permute(self, _table: [f32; 16], _words: Self::Words) -> Option<Self::Floats> {
        None
    }
    /// Twice the E2M1 value in the lowest four bits of each word, whatever the others are.
    fn doubled_e2m1(self, words: Self::Words) -> Self::Floats;
}

/// [`Vectors`] with dot products of bytes. `WIDE` codes use all eight bits; others are below 32.
pub trait Isa: Copy + 'static {
    type Vectors: Vectors;
    const NAME: &str;
    const INT8_TILING: Tiling;
    /// Rows at a time of the int8 kernel that decodes weights in registers. The memory idles during a second pass.
    const STREAMED_ROWS: usize = DIRECT_ROWS;
    /// What [`Self::accumulate`] subtracts from wide codes.
    const WIDE_CENTRE: f32 = 0.0;
    /// Whether [`Self::accumulate_pair`] is faster than its parts.
    const PAIRS_ROWS: bool = false;

    fn detect() -> Option<Self>;
    fn vectors(self) -> Self::Vectors;
    /// As [`Lanes::enter`].
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    /// Adds to each running sum four unsigned `codes` times four signed `x`.
    fn accumulate<const WIDE: bool>(self, sums: Words<Self>, codes: Words<Self>, x: Words<Self>) -> Words<Self>;

    /// The same for two rows and eight depths. The sums are in the form that [`Self::transpose_pair`] gives.
    #[inline(always)]
    fn accumulate_pair<const WIDE: bool>(
        self,
        mut sums: [Words<Self>; 2],
        codes: [Words<Self>; 2],
        x: [[i8; 8]; 2],
    ) -> [Words<Self>; 2] {
        for (sums, x) in sums.iter_mut().zip(x) {
            for (codes, x) in codes.into_iter().zip(cast::<_, [i32; 2]>(x)) {
                *sums = self.accumulate::<WIDE>(*sums, codes, self.vectors().splat_word(x));
            }
        }
        sums
    }

    /// Turns two rows' running sums into a pair's, and back.
    #[inline(always)]
    fn transpose_pair(self, sums: [Words<Self>; 2]) -> [Words<Self>; 2] {
        sums
    }

    /// Running sums as integers.
    #[inline(always)]
    fn finish<const WIDE: bool>(self, sums: Words<Self>) -> Words<Self> {
        sums
    }

    /// A running sum of narrow codes, given its parts from the first two and the last two of every four depths.
    #[inline(always)]
    fn running_sum([first, last]: [i16; 2]) -> i32 {
        i32::from(first) + i32::from(last)
    }

    /// Twice a running sum of narrow codes.
    #[inline(always)]
    fn double(self, sums: Words<Self>) -> Words<Self> {
        self.vectors().shift_left(sums, 1)
    }
}

/// An [`Isa`] that multiplies int16 faster than f32.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub trait Int16Products: Isa {
    /// Adds to each sum two of `a` times two of `b`.
    fn accumulate_int16(self, sums: Words<Self>, a: Words<Self>, b: Words<Self>) -> Words<Self>;
}

pub type Words<S> = <<S as Isa>::Vectors as Vectors>::Words;
pub type Floats<S> = <<S as Isa>::Vectors as Lanes>::Floats;
