//! Finds the smallest type that holds a projection's f32 scales exactly.

use super::Projection;
use super::cpu::zeroed;
use crate::error::Result;
use crate::float::Float;

/// An f32 graph made from a 16-bit checkpoint often has 16-bit scales. In f32 they are a fifth of what decoding reads.
///
/// A channel has `groups` scales, and is read as [`super::cpu_writer::Writer`] reads it.
pub fn narrowest(source: &Projection, is_native: bool, groups: usize) -> Result<Float> {
    let mut scales = zeroed(groups)?;
    let all_survive = |float: &Float| {
        (0..source.experts() * source.channels()).all(|row| {
            let channel = source.channel(row / source.channels(), row % source.channels());
            if is_native {
                channel.native().read_scales(&mut scales);
            } else {
                channel.read_scales(&mut scales);
            }
            scales.iter().all(|&scale| float.round(scale) == scale)
        })
    };
    Ok([Float::Bf16, Float::F16].into_iter().find(all_survive).unwrap_or(Float::F32))
}
