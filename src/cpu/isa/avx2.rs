//! AVX2 with BMI2, FMA and F16C, without and with AVX-VNNI. A panel is two vectors wide, and there are 16 registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Halves, Int16Products, Isa, LANES, Lanes, Tiling, Vectors, enter, operations, pinned};
use crate::quant::native::DOUBLED_E2M1;

type Floats = [__m256; 2];
type Words = [__m256i; 2];

#[derive(Clone, Copy)]
pub struct Avx2(());

#[derive(Clone, Copy)]
pub struct AvxVnni(Avx2);

/// Evaluates `$body` on each half of the named pairs.
macro_rules! halves {
    ($($pair:ident),* => $body:expr) => {
        [{ $(let $pair = $pair[0];)* $body }, { $(let $pair = $pair[1];)* $body }]
    };
}

/// The eight magnitudes, each with its index in the top four bits flipped. Flipping a whole code back sets the sign.
const E2M1_MAGNITUDES: [u32; 8] = {
    let (mut table, mut code) = ([0; 8], 0);
    while code < 8 {
        table[code] = (DOUBLED_E2M1[code] as f32).to_bits() ^ (code as u32) << 28;
        code += 1;
    }
    table
};

impl Lanes for Avx2 {
    type Floats = Floats;
    const WIDE_TILE: usize = 1;

    enter!("avx2,bmi2,fma,f16c");

    operations! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_mul_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn larger(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_max_ps(a, b)) }
        fn bits_to_exponent(floats: Floats) -> Floats { halves!(floats => cast(_mm256_slli_epi32::<23>(cast(floats)))) }

        fn sum_each(vectors: &[Floats; LANES]) -> Floats {
            let eights = vectors.as_chunks::<8>().0;
            halves!(eights => {
                let fours = eights.as_chunks::<4>().0;
                let [low, high] = halves!(fours => {
                    let pairs = fours.as_chunks::<2>().0;
                    let [low, high] = halves!(pairs => {
                        let [low, high] = halves!(pairs => _mm256_add_ps(pairs[0], pairs[1]));
                        _mm256_hadd_ps(low, high)
                    });
                    _mm256_hadd_ps(low, high)
                });
                _mm256_add_ps(_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
            })
        }

        fn widen_f16(halves: Halves) -> Floats {
            let halves: [__m128i; 2] = cast(halves);
            halves!(halves => _mm256_cvtph_ps(halves))
        }
        fn widen_bf16(halves: Halves) -> Floats {
            let halves: [__m128i; 2] = cast(halves);
            halves!(halves => cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))))
        }
        fn narrow_f16(floats: Floats) -> Halves { cast(halves!(floats => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats))) }
    }
}

impl Vectors for Avx2 {
    type Words = Words;
    const F32_TILING: Tiling = Tiling { direct_limit: 12, rows: 6, panels: 1 };
    const CHAINED_ROWS: usize = 2;

    operations! {
        fn to_floats(words: Words) -> Floats { halves!(words => _mm256_cvtepi32_ps(words)) }

        fn splat_word(word: i32) -> Words { [_mm256_set1_epi32(word); 2] }
        fn and(a: Words, b: Words) -> Words { halves!(a, b => _mm256_and_si256(a, b)) }
        fn max(a: Words, b: Words) -> Words { halves!(a, b => _mm256_max_epi32(a, b)) }
        fn shift_left(words: Words, bits: usize) -> Words {
            halves!(words => _mm256_sllv_epi32(words, _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right(words: Words, bits: usize) -> Words {
            halves!(words => _mm256_srlv_epi32(words, _mm256_set1_epi32(bits as i32)))
        }
        fn join_halves(low: Words, high: Words) -> Words { halves!(low, high => _mm256_blend_epi16::<0xaa>(low, high)) }

        fn widen_u8(bytes: [u8; 16]) -> Words {
            let bytes: [i64; 2] = cast(bytes);
            halves!(bytes => _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)))
        }
        fn e4m3_as_f16(bytes: [u8; LANES]) -> Halves {
            let (bits, magnitude) = (_mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(bytes))), _mm256_set1_epi16(0x3f80));
            let is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(bits, magnitude), magnitude);
            cast(_mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), bits), is_nan))
        }
        fn look_up(table: [u8; 16], bytes: Words) -> Words {
            halves!(bytes => _mm256_shuffle_epi8(cast([table; 2]), bytes))
        }
        fn doubled_e2m1(words: Words) -> Floats {
            halves!(words => {
                let magnitude = _mm256_permutevar8x32_epi32(cast(E2M1_MAGNITUDES), words);
                _mm256_castsi256_ps(_mm256_xor_si256(magnitude, _mm256_slli_epi32::<28>(words)))
            })
        }
    }
}

/// Narrow codes are summed in two 16-bit halves of each word. Those may wrap on the way, but a kernel ends each with at
/// most 16 products of 16 * 127, or 8 of 32 * 127.
impl Isa for Avx2 {
    type Vectors = Self;
    const NAME: &str = "avx2";
    const INT8_TILING: Tiling = Tiling { direct_limit: 16, rows: 4, panels: 1 };
    const WIDE_CENTRE: f32 = 128.0;

    fn detect() -> Option<Self> {
        let runs = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        runs.then_some(Self(()))
    }

    #[inline(always)]
    fn vectors(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        Lanes::enter(self, work)
    }

    /// A pair of wide products can saturate `vpmaddubsw`, so those codes are centred and their signs moved to `x`.
    #[inline(always)]
    fn accumulate<const WIDE: bool>(self, sums: Words, codes: Words, x: Words) -> Words {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            halves!(sums, codes, x => pinned(if WIDE {
                let centred = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(x, centred));
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            } else {
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, x))
            }))
        }
    }

    #[inline(always)]
    fn finish<const WIDE: bool>(self, sums: Words) -> Words {
        // SAFETY: `self` proves that the CPU has the instructions.
        if WIDE { sums } else { unsafe { halves!(sums => _mm256_madd_epi16(sums, _mm256_set1_epi16(1))) } }
    }

    #[inline(always)]
    fn running_sum(parts: [i16; 2]) -> i32 {
        cast(parts)
    }

    operations! {
        fn double(sums: Words) -> Words { halves!(sums => _mm256_add_epi16(sums, sums)) }
    }
}

pinned!("avx2", __m256i, ymm_reg);

impl Isa for AvxVnni {
    type Vectors = Avx2;
    const NAME: &str = "avx_vnni";
    const INT8_TILING: Tiling = Tiling { direct_limit: 16, rows: 6, panels: 1 };

    fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avxvnni")).map(Self)
    }

    #[inline(always)]
    fn vectors(self) -> Avx2 {
        self.0
    }

    enter!("avx2,bmi2,fma,f16c,avxvnni");

    #[inline(always)]
    fn accumulate<const WIDE: bool>(self, sums: Words, codes: Words, x: Words) -> Words {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { halves!(sums, codes, x => _mm256_dpbusd_avx_epi32(sums, codes, x)) }
    }
}

impl Int16Products for AvxVnni {
    operations! {
        fn accumulate_int16(sums: Words, a: Words, b: Words) -> Words { halves!(sums, a, b => vpdpwssd(sums, a, b)) }
    }
}

/// The compiler would split the intrinsic into two instructions.
#[inline]
#[target_feature(enable = "avxvnni")]
fn vpdpwssd(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: it touches no memory.
    unsafe {
        asm!("{{vex}} vpdpwssd {0}, {1}, {2}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    sums
}
