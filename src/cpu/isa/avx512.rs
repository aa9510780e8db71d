//! AVX-512, without and with VNNI. A panel is one vector wide, and there are 32 registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::Avx2;
use super::{Halves, Int16Products, Isa, LANES, Lanes, Tiling, Vectors, enter, operations, pinned};
use crate::quant::native::DOUBLED_E2M1;

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

#[derive(Clone, Copy)]
pub struct Avx512Vnni(Avx512);

impl Lanes for Avx512 {
    type Floats = __m512;
    const WIDE_TILE: usize = 4;

    enter!("avx512f,avx512bw,avx512dq,avx512vl,bmi2");

    operations! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn larger(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn bits_to_exponent(floats: __m512) -> __m512 { cast(_mm512_slli_epi32::<23>(cast(floats))) }

        fn sum_each(vectors: &[__m512; LANES]) -> __m512 {
            // Each round halves the vectors, by adding the odd lanes of two of them to their even ones.
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            let mut sums = *vectors;
            for count in [8, 4, 2, 1] {
                for index in 0..count {
                    let (a, b) = (sums[2 * index], sums[2 * index + 1]);
                    sums[index] = _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
                }
            }
            sums[0]
        }

        fn widen_f16(halves: Halves) -> __m512 { _mm512_cvtph_ps(cast(halves)) }
        fn widen_bf16(halves: Halves) -> __m512 { cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(halves)))) }
        fn narrow_f16(floats: __m512) -> Halves { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats)) }
    }
}

impl Vectors for Avx512 {
    type Words = __m512i;
    const F32_TILING: Tiling = Tiling { direct_limit: 32, rows: 6, panels: 4 };
    const CHAINED_ROWS: usize = 4;

    #[inline(always)]
    fn e4m3_as_f16(self, bytes: [u8; LANES]) -> Halves {
        self.0.e4m3_as_f16(bytes)
    }

    operations! {
        fn to_floats(words: __m512i) -> __m512 { _mm512_cvtepi32_ps(words) }

        fn splat_word(word: i32) -> __m512i { _mm512_set1_epi32(word) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn max(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn shift_left(words: __m512i, bits: usize) -> __m512i {
            _mm512_sllv_epi32(words, _mm512_set1_epi32(bits as i32))
        }
        fn shift_right(words: __m512i, bits: usize) -> __m512i {
            _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32))
        }
        fn join_halves(low: __m512i, high: __m512i) -> __m512i { _mm512_mask_blend_epi16(0xaaaa_aaaa, low, high) }

        fn widen_u8(bytes: [u8; 16]) -> __m512i { _mm512_cvtepu8_epi32(cast(bytes)) }
        fn look_up(table: [u8; 16], bytes: __m512i) -> __m512i { _mm512_shuffle_epi8(cast([table; 4]), bytes) }
        fn permute(table: [f32; 16], words: __m512i) -> Option<__m512> {
            Some(_mm512_permutexvar_ps(words, cast(table)))
        }
        fn doubled_e2m1(words: __m512i) -> __m512 {
            _mm512_permutexvar_ps(words, _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(DOUBLED_E2M1))))
        }
    }
}

/// Sums as [`Avx2`] does, in vectors twice as wide.
impl Isa for Avx512 {
    type Vectors = Self;
    const NAME: &str = "avx512bw";
    const INT8_TILING: Tiling = Tiling { direct_limit: 8, rows: 6, panels: 2 };
    const WIDE_CENTRE: f32 = 128.0;

    fn detect() -> Option<Self> {
        let runs = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect().filter(|_| runs).map(Self)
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
    fn accumulate<const WIDE: bool>(self, sums: __m512i, codes: __m512i, x: __m512i) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            pinned(if WIDE {
                let centred = _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN));
                let signed = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(centred), _mm512_setzero_si512(), x);
                let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(centred), signed);
                _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
            } else {
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, x))
            })
        }
    }

    #[inline(always)]
    fn finish<const WIDE: bool>(self, sums: __m512i) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions.
        if WIDE { sums } else { unsafe { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) } }
    }

    #[inline(always)]
    fn running_sum(parts: [i16; 2]) -> i32 {
        cast(parts)
    }

    operations! {
        fn double(sums: __m512i) -> __m512i { _mm512_add_epi16(sums, sums) }
    }
}

pinned!("avx512f", __m512i, zmm_reg);

impl Isa for Avx512Vnni {
    type Vectors = Avx512;
    const NAME: &str = "avx512";
    const INT8_TILING: Tiling = Tiling { direct_limit: 16, rows: 6, panels: 2 };
    const STREAMED_ROWS: usize = 8;

    fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }

    #[inline(always)]
    fn vectors(self) -> Avx512 {
        self.0
    }

    enter!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2");

    #[inline(always)]
    fn accumulate<const WIDE: bool>(self, sums: __m512i, codes: __m512i, x: __m512i) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_dpbusd_epi32(sums, codes, x) }
    }
}

impl Int16Products for Avx512Vnni {
    operations! {
        fn accumulate_int16(sums: __m512i, a: __m512i, b: __m512i) -> __m512i { vpdpwssd(sums, a, b) }
    }
}

/// The compiler would split the intrinsic into two instructions.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it touches no memory.
    unsafe {
        asm!("vpdpwssd {0}, {1}, {2}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    sums
}
