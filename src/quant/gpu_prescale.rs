//! Prescaled scales, which let a kernel unpack two weights with one multiply-add; see `NibbleWeights::prescaled`.

use super::{Code, Format, Projection};
use crate::float::Float;

/// How far below its channel's largest a scale may lie. Beyond that, its weights would fall so deep among f16's
/// subnormals as to lose more than their usual rounding.
const WIDEST_RANGE: f32 = 256.0;
/// Keeps the multipliers well inside f32.
const MAGNITUDES: std::ops::Range<f32> = 1e-18..1e18;

pub fn can_prescale(projection: &Projection) -> bool {
    let Format::Int(int) = projection.format() else { return false };
    if int.has_zeros || int.block.is_some_and(|block| block < 32) {
        return false;
    }
    let mut scales = vec![0.0; int.groups(projection.depth())];
    (0..projection.experts() * projection.channels()).all(|row| {
        projection.channel(row / projection.channels(), row % projection.channels()).read_scales(&mut scales);
        // Magnitudes order as their bits do, with NaN on top. Taking 1 away puts the zeros out of the minimum's way.
        let bits = scales.iter().map(|scale| scale.abs().to_bits());
        let (least, most) =
            bits.fold((u32::MAX, 0), |(least, most), bits| (least.min(bits.wrapping_sub(1)), most.max(bits)));
        let (smallest, largest) = (f32::from_bits(least.wrapping_add(1)), f32::from_bits(most));
        largest == 0.0 || (MAGNITUDES.contains(&largest) && smallest * WIDEST_RANGE >= largest)
    })
}

/// The exponent of what an integer code's lowest bit is worth where it lies, read as `element`.
pub fn integer_unit(element: Float, code: Code, channel: usize) -> i32 {
    let smallest_subnormal = if element == Float::Bf16 { -133 } else { -24 };
    smallest_subnormal + if code == Code::Int4 && channel % 2 == 1 { 4 } else { 0 }
}

/// Prescales one channel's `scales` for storing as `element`, and returns its multiplier. Codes are read `2^unit` too small.
pub fn prescale(scales: &mut [f32], element: Float, unit: i32) -> f64 {
    let top = if element == Float::Bf16 { 126 } else { 15 };
    // A little more, so that rounding cannot carry it past the top.
    let largest = f64::from(scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest))) * 1.001;
    if largest == 0.0 {
        return 1.0;
    }
    let raise = top - ((largest.to_bits() >> 52) as i32 - 1023);
    let factor = 2f64.powi(raise);
    scales.iter_mut().for_each(|scale| *scale = (f64::from(*scale) * factor) as f32);
    2f64.powi(-raise - unit)
}
