//! Arm's NEON with dot products, without and with int8 matrix products. A panel is four vectors wide, and there are 32
//! registers.
//!
//! Stable Rust has no intrinsics for `sdot` and `smmla`, so they are written as assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Halves, Isa, LANES, Lanes, Tiling, Vectors, enter, operations};
use crate::quant::native::DOUBLED_E2M1;

type Floats = [float32x4_t; 4];
type Words = [int32x4_t; 4];

#[derive(Clone, Copy)]
pub struct Neon(());

#[derive(Clone, Copy)]
pub struct NeonI8mm(Neon);

/// Evaluates `$body` on each quarter of the named arrays.
macro_rules! quarters {
    ($($array:ident),* => $body:expr) => {
        [
            { $(let $array = $array[0];)* $body },
            { $(let $array = $array[1];)* $body },
            { $(let $array = $array[2];)* $body },
            { $(let $array = $array[3];)* $body },
        ]
    };
}

impl Lanes for Neon {
    type Floats = Floats;
    const WIDE_TILE: usize = 1;

    enter!("neon,dotprod");

    operations! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn add(a: Floats, b: Floats) -> Floats { quarters!(a, b => vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { quarters!(a, b => vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { quarters!(a, b => vmulq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { quarters!(a, b, c => vfmaq_f32(c, a, b)) }
        fn larger(a: Floats, b: Floats) -> Floats { quarters!(a, b => vmaxq_f32(a, b)) }
        fn bits_to_exponent(floats: Floats) -> Floats { quarters!(floats => cast(vshlq_n_s32::<23>(cast(floats)))) }

        fn sum_each(vectors: &[Floats; LANES]) -> Floats {
            let fours = vectors.as_chunks::<4>().0;
            quarters!(fours => {
                let [a, b, c, d] = quarters!(fours => vaddq_f32(vaddq_f32(fours[0], fours[1]), vaddq_f32(fours[2], fours[3])));
                vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d))
            })
        }

        fn widen_f16(halves: Halves) -> Floats {
            let halves: [uint16x4_t; 4] = cast(halves);
            quarters!(halves => {
                let floats;
                asm!("fcvtl {0:v}.4s, {1:v}.4h", out(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
                floats
            })
        }
        fn widen_bf16(halves: Halves) -> Floats {
            let halves: [uint16x4_t; 4] = cast(halves);
            quarters!(halves => cast(vshll_n_u16::<16>(halves)))
        }
        fn narrow_f16(floats: Floats) -> Halves {
            cast(quarters!(floats => {
                let halves: uint16x4_t;
                asm!("fcvtn {0:v}.4h, {1:v}.4s", out(vreg) halves, in(vreg) floats, options(pure, nomem, nostack));
                halves
            }))
        }
    }
}

impl Vectors for Neon {
    type Words = Words;
    const F32_TILING: Tiling = Tiling { direct_limit: 12, rows: 6, panels: 1 };
    const CHAINED_ROWS: usize = 2;

    operations! {
        fn to_floats(words: Words) -> Floats { quarters!(words => vcvtq_f32_s32(words)) }

        fn splat_word(word: i32) -> Words { [vdupq_n_s32(word); 4] }
        fn and(a: Words, b: Words) -> Words { quarters!(a, b => vandq_s32(a, b)) }
        fn max(a: Words, b: Words) -> Words { quarters!(a, b => vmaxq_s32(a, b)) }
        fn shift_left(words: Words, bits: usize) -> Words { quarters!(words => vshlq_s32(words, vdupq_n_s32(bits as i32))) }
        fn shift_right(words: Words, bits: usize) -> Words {
            quarters!(words => cast(vshlq_u32(cast(words), vdupq_n_s32(-(bits as i32)))))
        }
        fn join_halves(low: Words, high: Words) -> Words { quarters!(low, high => vbslq_s32(vdupq_n_u32(0xffff), low, high)) }

        fn widen_u8(bytes: [u8; LANES]) -> Words {
            let (low, high) = (vmovl_u8(vget_low_u8(cast(bytes))), vmovl_high_u8(cast(bytes)));
            cast([vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)])
        }
        fn e4m3_as_f16(bytes: [u8; LANES]) -> Halves {
            let magnitude = vdupq_n_s16(0x3f80);
            cast(cast::<_, [int8x8_t; 2]>(bytes).map(|bytes| {
                let bits = vshll_n_s8::<7>(bytes);
                let is_nan = vceqq_s16(vandq_s16(bits, magnitude), magnitude);
                vorrq_s16(vbicq_s16(bits, vdupq_n_s16(0x4000)), cast(is_nan))
            }))
        }
        fn look_up(table: [u8; 16], bytes: Words) -> Words { quarters!(bytes => cast(vqtbl1q_u8(cast(table), cast(bytes)))) }
        fn doubled_e2m1(words: Words) -> Floats {
            quarters!(words => {
                let values = vqtbl1q_s8(cast(DOUBLED_E2M1), cast(vshrq_n_u32::<4>(vshlq_n_u32::<28>(cast(words)))));
                vcvtq_f32_s32(vshrq_n_s32::<24>(cast(values)))
            })
        }
    }
}

/// Both operands of Arm's products are signed. Narrow codes are the same either way, and wide ones are centred.
#[inline(always)]
fn signed<const WIDE: bool>(codes: int32x4_t) -> int32x4_t {
    // SAFETY: every 64-bit Arm CPU has the instructions.
    if WIDE { unsafe { veorq_s32(codes, cast(vdupq_n_s8(i8::MIN))) } } else { codes }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches no memory.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

/// Adds the four products of `a`'s two halves with `b`'s, `b` varying fastest.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches no memory.
    unsafe {
        asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

impl Isa for Neon {
    type Vectors = Self;
    const NAME: &str = "neon";
    const INT8_TILING: Tiling = Tiling { direct_limit: 16, rows: 4, panels: 1 };
    const WIDE_CENTRE: f32 = 128.0;

    fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    #[inline(always)]
    fn vectors(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        Lanes::enter(self, work)
    }

    #[inline(always)]
    fn accumulate<const WIDE: bool>(self, sums: Words, codes: Words, x: Words) -> Words {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { quarters!(sums, codes, x => sdot(sums, signed::<WIDE>(codes), x)) }
    }
}

/// In a pair of sums, the first has each quarter's first two channels for both rows, and the second its last two.
impl Isa for NeonI8mm {
    type Vectors = Neon;
    const NAME: &str = "neon_i8mm";
    const INT8_TILING: Tiling = Neon::INT8_TILING;
    const WIDE_CENTRE: f32 = Neon::WIDE_CENTRE;
    const PAIRS_ROWS: bool = true;

    fn detect() -> Option<Self> {
        Neon::detect().filter(|_| is_aarch64_feature_detected!("i8mm")).map(Self)
    }

    #[inline(always)]
    fn vectors(self) -> Neon {
        self.0
    }

    enter!("neon,dotprod,i8mm");

    #[inline(always)]
    fn accumulate<const WIDE: bool>(self, sums: Words, codes: Words, x: Words) -> Words {
        self.0.accumulate::<WIDE>(sums, codes, x)
    }

    #[inline(always)]
    fn accumulate_pair<const WIDE: bool>(self, sums: [Words; 2], codes: [Words; 2], x: [[i8; 8]; 2]) -> [Words; 2] {
        let ([low, high], [early, late]) = (sums, codes);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            [
                quarters!(low, early, late => smmla(low, cast(x), signed::<WIDE>(vzip1q_s32(early, late)))),
                quarters!(high, early, late => smmla(high, cast(x), signed::<WIDE>(vzip2q_s32(early, late)))),
            ]
        }
    }

    operations! {
        fn transpose_pair(sums: [Words; 2]) -> [Words; 2] {
            let [a, b] = sums;
            [quarters!(a, b => cast(vzip1q_s64(cast(a), cast(b)))), quarters!(a, b => cast(vzip2q_s64(cast(a), cast(b))))]
        }
    }
}
