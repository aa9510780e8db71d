//! What the kernels need of an instruction set. A value of such a type proves that the CPU has it.
//!
//! Code that uses these operations must be `#[inline(always)]` up to a call of `enter`, closures included. Elsewhere it
//! is still correct, but each instruction becomes a call.

use std::arch::x86_64::__m256i;

use bytemuck::Pod;

/// Rows at a time of the kernels that decode weights in registers. More are no faster, even with 32 registers.
pub const DIRECT_ROWS: usize = 4;

/// The largest tile that fits the registers, and when to use which kernel.
pub struct Tiling {
    /// With more rows than this, weights are unpacked into the L1 cache first.
    pub direct_limit: usize,
    /// Rows and panels at a time of the kernel that reads unpacked weights.
    pub rows: usize,
    pub panels: usize,
}

/// Arithmetic on a value for each channel of a panel.
pub trait Vectors: Copy + 'static {
    type Floats: Pod;
    /// 32-bit integers.
    type Words: Pod;
    const F32_TILING: Tiling;
    /// Up to this many rows, and at least half of [`DIRECT_ROWS`], can keep two sums each while weights are decoded.
    const CHAINED_ROWS: usize;

    /// Runs `work` in a function of its own, compiled for these instructions.
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn to_floats(self, words: Self::Words) -> Self::Floats;

    fn splat_word(self, word: i32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn max(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: usize) -> Self::Words;
    /// The lower 16 bits of each of `low`, under the upper 16 of `high`.
    fn join_halves(self, low: Self::Words, high: Self::Words) -> Self::Words;

    fn widen_u8(self, bytes: [u8; 16]) -> Self::Words;
    fn widen_u16(self, halves: __m256i) -> Self::Words;
    fn widen_f16(self, halves: __m256i) -> Self::Floats;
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
    /// What [`Self::accumulate`] subtracts from wide codes.
    const WIDE_CENTRE: f32 = 0.0;

    fn detect() -> Option<Self>;
    fn vectors(self) -> Self::Vectors;
    /// As [`Vectors::enter`].
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    /// Adds to each running sum four unsigned `codes` times four signed `x`.
    fn accumulate<const WIDE: bool>(self, sums: Words<Self>, codes: Words<Self>, x: Words<Self>) -> Words<Self>;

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

pub type Words<S> = <<S as Isa>::Vectors as Vectors>::Words;
pub type Floats<S> = <<S as Isa>::Vectors as Vectors>::Floats;

/// Defines methods whose bodies are intrinsics.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty { $($body:tt)* })*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and none of them touches memory.
            unsafe { $($body)* }
        }
    )*};
}

/// Defines `enter`, for the features that `Self` proves.
macro_rules! enter {
    ($features:literal) => {
        #[inline(always)]
        fn enter<T>(self, work: impl FnOnce() -> T) -> T {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn compiled<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `self` proves that the CPU has the features.
            unsafe { compiled(work) }
        }
    };
}

/// Defines `pinned`, which makes the compiler compute a sum where it is called. Left to itself the compiler regroups a
/// kernel's sums, and runs out of registers.
macro_rules! pinned {
    ($feature:literal, $vector:ty, $registers:ident) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn pinned(mut sum: $vector) -> $vector {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout($registers) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
    };
}

/// `for $index in 0..$count`, unrolled whatever the body's size. The count is at most 16, and known when compiling.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:block) => {
        unrolled!($index < $count, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 => $body)
    };
    ($index:ident < $count:expr, $($value:literal)* => $body:block) => {
        $(if const { $count > $value } {
            let $index: usize = std::convert::identity($value); // hides the unused copies from the bounds lint
            $body
        })*
    };
}

/// Evaluates `$body` with `$count`, from 1 to `$most`, as the constant `$name`. `$most` is a constant up to 8.
macro_rules! with_constant {
    ($name:ident = $count:expr, $most:expr => $body:expr) => {
        with_constant!($name = $count, $most, 1 2 3 4 5 6 7 8 => $body)
    };
    ($name:ident = $count:expr, $most:expr, $($value:literal)* => $body:expr) => {
        match $count {
            $($value if const { $most >= $value } => {
                const $name: usize = $value;
                $body
            })*
            _ => unreachable!("a tile is larger than its kernel"),
        }
    };
}

pub(super) use {enter, operations, pinned, unrolled, with_constant};
