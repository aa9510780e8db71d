//! Finds the smallest type that holds a projection's f32 scales exactly.

use half::{bf16, f16};

use super::Projection;
use super::cpu::zeroed;
use crate::error::Result;
use crate::float::Float;

/// An f32 graph made from a 16-bit checkpoint often has 16-bit scales. In f32 they are a fifth of what decoding reads.
///
/// A channel has `groups` scales, and is read as [`super::cpu_writer::Writer`] reads it.
pub fn narrowest(source: &Projection, is_native: bool, groups: usize) -> Result<Float> {
    let mut scales = zeroed(groups)?;
    let mut all_survive = |round: fn(f32) -> f32| {
        (0..source.experts() * source.channels()).all(|row| {
            let channel = source.channel(row / source.channels(), row % source.channels());
            if is_native {
                channel.native().read_scales(&mut scales);
            } else {
                channel.read_scales(&mut scales);
            }
            scales.iter().all(|&scale| round(scale) == scale)
        })
    };
    Ok(if all_survive(|scale| bf16::from_f32(scale).to_f32()) {
        Float::Bf16
    } else if all_survive(|scale| f16::from_f32(scale).to_f32()) {
        Float::F16
    } else {
        Float::F32
    })
}
