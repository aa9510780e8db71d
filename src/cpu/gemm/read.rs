//! Loads from a panel: scales and zero points of every stored type.

use bytemuck::{cast, pod_read_unaligned};

use crate::cpu::convert::load;
use crate::cpu::isa::Vectors;
use crate::float::Float;
use crate::quant::cpu::{Coding, PANEL, Panel, ZeroStorage};
use crate::quant::native::ScaleType;

/// The scales of `group`, times the panel's factors for FP4. `is_fp4` is a constant, to keep loops short.
#[inline(always)]
pub fn scales<V: Vectors>(v: V, is_fp4: bool, coding: &Coding, panel: &Panel, group: usize) -> V::Floats {
    let scales = match (is_fp4, coding.scale_type) {
        (false, ScaleType::Float(kind)) => return load(v, kind, panel.scales, group),
        (true, ScaleType::E8m0) => e8m0(v, panel.scales.as_chunks().0[group]),
        (true, ScaleType::E4m3) => e4m3(v, panel.scales.as_chunks().0[group]),
        (true, ScaleType::Float(Float::F16)) => load(v, Float::F16, panel.scales, group),
        (true, ScaleType::Float(_)) => load(v, Float::Bf16, panel.scales, group),
        (false, _) => unreachable!("only FP4 has scales of a byte"),
    };
    v.mul(scales, pod_read_unaligned(bytemuck::cast_slice(&panel.factors[..PANEL])))
}

#[inline(always)]
pub fn zeros<V: Vectors>(v: V, coding: &Coding, panel: &Panel, group: usize) -> V::Floats {
    match coding.zeros {
        ZeroStorage::Midpoint => v.splat(coding.code.midpoint().into()),
        ZeroStorage::Bytes => v.to_floats(v.widen_u8(panel.zeros.as_chunks().0[group])),
        ZeroStorage::Floats(kind) => load(v, kind, panel.zeros, group),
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
    v.mul(v.widen_f16(v.e4m3_as_f16(bytes)), v.splat(256.0))
}
