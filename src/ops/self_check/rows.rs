//! How a self-check judges a result: as the tests do, by each row's relative error.

use crate::error::{Error, Result};
use crate::float::Float;

/// For kernels that do not quantize activations.
pub fn bound_of(float: Float) -> f32 {
    if float == Float::Bf16 { 3e-2 } else { 4e-3 }
}

pub fn compare_rows(found: &[f32], expected: &[f32], width: usize, bound: f32) -> Result<()> {
    for (row, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
        let distance: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        let error = (distance / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        if error.is_nan() || error > bound {
            return Err(Error::Runtime(format!("row {row} differs from the CPU's by {error:.1e}, over {bound:.0e}")));
        }
    }
    Ok(())
}
