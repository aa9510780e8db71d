//! Loads from a panel: floats, scales and zero points of every stored type.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::isa::Vectors;
use crate::float::Float;
use crate::quant::cpu::{Coding, PANEL, Panel, ZeroStorage};
use crate::quant::native::ScaleType;

/// Row `index` of `part`, which is indexed `[row][channel]`.
#[inline(always)]
pub fn floats<V: Vectors>(v: V, kind: Float, part: &[u8], index: usize) -> V::Floats {
    match kind {
        Float::F32 => cast::<[u8; 64], _>(part.as_chunks().0[index]),
        Float::F16 => v.widen_f16(cast::<[u8; 32], _>(part.as_chunks().0[index])),
        Float::Bf16 => cast(v.shift_left(v.widen_u16(cast::<[u8; 32], _>(part.as_chunks().0[index])), 16)),
    }
}

/// The scales of `group`, times the panel's factors for FP4. `is_fp4` is a constant, to keep loops short.
#[inline(always)]
pub fn scales<V: Vectors>(v: V, is_fp4: bool, coding: &Coding, panel: &Panel, group: usize) -> V::Floats {
    let scales = match (is_fp4, coding.scale_type) {
        (false, ScaleType::Float(kind)) => return floats(v, kind, panel.scales, group),
        (true, ScaleType::E8m0) => e8m0(v, panel.scales.as_chunks().0[group]),
        (true, ScaleType::E4m3) => e4m3(v, panel.scales.as_chunks().0[group]),
        _ => unreachable!("FP4 and only FP4 has scales of a byte"),
    };
    v.mul(scales, pod_read_unaligned(bytemuck::cast_slice(&panel.factors[..PANEL])))
}

#[inline(always)]
pub fn zeros<V: Vectors>(v: V, coding: &Coding, panel: &Panel, group: usize) -> V::Floats {
    match coding.zeros {
        ZeroStorage::Midpoint => v.splat(coding.code.midpoint().into()),
        ZeroStorage::Bytes => v.to_floats(v.widen_u8(panel.zeros.as_chunks().0[group])),
        ZeroStorage::Floats(kind) => floats(v, kind, panel.zeros, group),
    }
}

#[inline(always)]
fn e8m0<V: Vectors>(v: V, bytes: [u8; PANEL]) -> V::Floats {
    // A byte is a float's exponent, except that 0 stands for a subnormal and 255 for NaN rather than infinity.
    let scales = cast(v.max(v.shift_left(v.widen_u8(bytes), 23), v.splat_word(1 << 22)));
    v.mul_add(scales, v.splat(0.0), scales)
}

#[inline(always)]
fn e4m3<V: Vectors>(v: V, bytes: [u8; PANEL]) -> V::Floats {
    // Placed at the low end of an f16's exponent, the bits read as 1/256 of their value, subnormals included.
    // SAFETY: every instruction set here includes AVX2.
    let halves = unsafe {
        let (bits, magnitude) = (_mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(bytes))), _mm256_set1_epi16(0x3f80));
        let is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(bits, magnitude), magnitude);
        _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), bits), is_nan)
    };
    v.mul(v.widen_f16(halves), v.splat(256.0))
}
