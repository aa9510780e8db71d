//! Conversion between f32 and the model's float type, at any alignment.

use bytemuck::cast;
use half::bf16;

use super::isa::{LANES, Lanes};
use crate::float::Float;

/// The vector at `index` in `bytes`.
#[inline(always)]
pub fn load<V: Lanes>(v: V, float: Float, bytes: &[u8], index: usize) -> V::Floats {
    match float {
        Float::F32 => cast::<[u8; 64], _>(bytes.as_chunks().0[index]),
        Float::F16 => v.widen_f16(bytes.as_chunks().0[index]),
        Float::Bf16 => v.widen_bf16(bytes.as_chunks().0[index]),
    }
}

/// Fills the start of `out` with all the floats of `bytes`.
#[inline(always)]
pub fn widen<V: Lanes>(v: V, float: Float, bytes: &[u8], out: &mut [f32]) {
    let out = &mut out[..bytes.len() / float.bytes()];
    if float == Float::F32 {
        return bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
    }
    let (vectors, rest) = bytes.as_chunks();
    let (out_vectors, out_rest) = out.as_chunks_mut::<LANES>();
    for (out, &halves) in out_vectors.iter_mut().zip(vectors) {
        *out = cast(if float == Float::F16 { v.widen_f16(halves) } else { v.widen_bf16(halves) });
    }
    if !rest.is_empty() {
        let mut padded = [0; 2 * LANES];
        padded[..rest.len()].copy_from_slice(rest);
        out_rest.copy_from_slice(&cast::<_, [f32; LANES]>(load(v, float, &padded, 0))[..out_rest.len()]);
    }
}

/// Fills `out` with the first of `values`, rounded to `float`.
#[inline(always)]
pub fn narrow<V: Lanes>(v: V, float: Float, values: &[f32], out: &mut [u8]) {
    let values = &values[..out.len() / float.bytes()];
    match float {
        Float::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
        Float::Bf16 => {
            for (out, &value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                *out = bf16::from_f32(value).to_le_bytes();
            }
        }
        Float::F16 => {
            let (vectors, rest) = values.as_chunks::<LANES>();
            let (out_vectors, out_rest) = out.as_chunks_mut();
            for (out, &vector) in out_vectors.iter_mut().zip(vectors) {
                *out = v.narrow_f16(cast(vector));
            }
            if !rest.is_empty() {
                let mut padded = [0.0; LANES];
                padded[..rest.len()].copy_from_slice(rest);
                out_rest.copy_from_slice(&v.narrow_f16(cast(padded))[..out_rest.len()]);
            }
        }
    }
}
