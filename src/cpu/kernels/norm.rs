//! The RMS norm of a sum, and a router's logits from it.

use std::ops::Range;

use bytemuck::cast;

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::convert::{narrow, widen};
use crate::cpu::isa::{LANES, Lanes};
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::quant::zeroed;

/// One thread's rows of floats.
struct Buffers {
    /// Which row `normalized` is.
    row: Option<usize>,
    sum: Vec<f32>,
    normalized: Vec<f32>,
}

/// A unit of work is one of a row's logits, or a row if there is no router. Each thread normalizes the row for itself,
/// which takes less time than waiting for another to. The one with a row's first unit stores it.
pub unsafe fn run(norm: &abi::Norm, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (rows, width) = (norm.rows as usize, norm.width as usize);
    let per_row = (norm.experts as usize).max(1);
    let grid = Grid::of_units(rows * per_row, rows * per_row * width * ELEMENT_COST);
    let buffers = || Ok(Buffers { row: None, sum: zeroed(width)?, normalized: zeroed(width)? });
    schedule::run(threads, grid, buffers, |buffers, _, units| {
        // SAFETY: the caller's promise, and each unit is one thread's.
        with_lanes!(variant, v => unsafe { run_units(v, norm, per_row, units, buffers) });
    })
}

#[inline(always)]
unsafe fn run_units<V: Lanes>(v: V, norm: &abi::Norm, per_row: usize, units: Range<usize>, buffers: &mut Buffers) {
    let (float, width) = (float_of_code(norm.type_), norm.width as usize);
    let row_bytes = width * float.bytes();
    for unit in units {
        let (row, expert) = (unit / per_row, unit % per_row);
        // SAFETY: the caller's promise.
        unsafe {
            if buffers.row.replace(row) != Some(row) {
                normalize(v, norm, row, buffers);
            }
            for (array, values) in [(norm.output, &buffers.normalized), (norm.sum, &buffers.sum)] {
                if expert == 0 && array != Pointer::NULL {
                    narrow(v, float, values, bytes_mut(array.at(row * row_bytes), row_bytes));
                }
            }
            if norm.router != Pointer::NULL {
                let router: &[f32] = bytemuck::cast_slice(bytes(norm.router, per_row * (width + 1) * size_of::<f32>()));
                let logit =
                    dot(v, &buffers.normalized, &router[expert * width..][..width]) + router[per_row * width + expert];
                narrow(v, float, &[logit], bytes_mut(norm.logits.at(unit * float.bytes()), float.bytes()));
            }
        }
    }
}

#[inline(always)]
unsafe fn normalize<V: Lanes>(v: V, norm: &abi::Norm, row: usize, Buffers { sum, normalized, .. }: &mut Buffers) {
    let float = float_of_code(norm.type_);
    let row_bytes = sum.len() * float.bytes();
    // SAFETY: the caller's promise.
    let row_of = |array: Pointer, row: usize| unsafe { bytes(array.at(row * row_bytes), row_bytes) };
    widen(v, float, row_of(norm.input, row), sum);
    for value in sum.iter_mut() {
        *value *= norm.input_scale;
    }
    let other = normalized;
    for (array, row, scale) in [(norm.skip, row % norm.skip_rows.max(1) as usize, norm.skip_scale), (norm.bias, 0, 1.0)]
    {
        if array != Pointer::NULL {
            widen(v, float, row_of(array, row), other);
            for (value, term) in sum.iter_mut().zip(&*other) {
                *value += term * scale;
            }
        }
    }
    let factor = (dot(v, sum, sum) / sum.len() as f32 + norm.epsilon).sqrt().recip();
    widen(v, float, row_of(norm.gain, 0), other);
    for (gain, value) in other.iter_mut().zip(&*sum) {
        *gain *= value * factor;
    }
}

/// Of two slices of one length.
#[inline(always)]
pub fn dot<V: Lanes>(v: V, left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = left.as_chunks::<{ 2 * LANES }>();
    let (right, right_rest) = right.as_chunks::<{ 2 * LANES }>();
    let mut sums = [v.splat(0.0); 2];
    for (&left, &right) in left.iter().zip(right) {
        let [left, right]: [[V::Floats; 2]; 2] = [cast(left), cast(right)];
        sums = [v.mul_add(left[0], right[0], sums[0]), v.mul_add(left[1], right[1], sums[1])];
    }
    v.total(v.add(sums[0], sums[1])) + left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum::<f32>()
}
