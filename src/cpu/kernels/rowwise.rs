//! Functions of a whole row.

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::activation::exp;
use crate::cpu::isa::Lanes;
use crate::cpu::kernels::norm::dot;
use crate::cpu::memory::{bytes, bytes_mut, load, store};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::quant::zeroed;

pub unsafe fn run(launch: &abi::Rowwise, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (rows, width, count) = (launch.rows as usize, launch.width as usize, launch.count as usize);
    let grid = Grid::of_units(rows, rows * (width + count) * ELEMENT_COST);
    let buffers = || Ok([zeroed(width)?, zeroed(count.max(1))?]);
    schedule::run(threads, grid, buffers, |[values, few], _, rows| {
        with_lanes!(variant, v => for row in rows {
            // SAFETY: the caller's promise, and each row is one thread's.
            unsafe { run_row(v, launch, row, values, few) };
        });
    })
}

#[inline(always)]
unsafe fn run_row<V: Lanes>(v: V, launch: &abi::Rowwise, row: usize, values: &mut [f32], few: &mut [f32]) {
    let (float, count) = (float_of_code(launch.type_), launch.count as usize);
    // SAFETY: the caller's promise, here and below.
    unsafe { load(v, float, launch.input, row * launch.input_stride as usize, values) };
    let width = values.len();
    // SAFETY: likewise.
    let position = |index: usize| unsafe { position(launch, row * count + index, width) };
    let results: &[f32] = match launch.function {
        abi::ROW_SOFTMAX => {
            let largest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            values.iter_mut().for_each(|value| *value = exp(*value - largest));
            scaled(values, sum(values).recip())
        }
        abi::ROW_UNIT => {
            let squares = dot(v, values, values);
            scaled(values, if squares == 0.0 { 0.0 } else { squares.sqrt().recip() })
        }
        abi::ROW_SUM => &[sum(values)],
        abi::ROW_TOP => {
            for (own, &value) in values.iter().enumerate() {
                let rank = values.iter().enumerate().filter(|&other| precedes(other, (own, value))).count();
                if rank < count {
                    few[rank] = value;
                    if launch.positions != Pointer::NULL {
                        // SAFETY: likewise.
                        unsafe { bytes_mut(launch.positions.at((row * count + rank) * 8), 8) }
                            .copy_from_slice(&(own as i64).to_le_bytes());
                    }
                }
            }
            few
        }
        abi::ROW_GATHER => {
            (0..count).for_each(|index| few[index] = position(index).map_or(f32::NAN, |at| values[at]));
            few
        }
        _ if row >= launch.index_rows as usize => values,
        _ => {
            // SAFETY: likewise.
            unsafe { load(v, float, launch.updates, row * count, &mut few[..count]) };
            let is_valid = (0..count).all(|index| position(index).map(|at| values[at] = few[index]).is_some());
            if is_valid { values } else { scaled(values, f32::NAN) }
        }
    };
    // SAFETY: likewise.
    unsafe { store(v, float, results, launch.output, row * results.len()) };
}

/// In f64, since a row may be as long as a vocabulary.
#[inline(always)]
fn sum(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |sum, &value| sum + f64::from(value)) as f32
}

#[inline(always)]
fn scaled(values: &mut [f32], factor: f32) -> &[f32] {
    values.iter_mut().for_each(|value| *value *= factor);
    values
}

#[inline(always)]
fn precedes((index, &value): (usize, &f32), (other_index, other): (usize, f32)) -> bool {
    let is_above = |a: f32, b: f32| a > b || (a.is_nan() && !b.is_nan());
    if index < other_index { !is_above(other, value) } else { is_above(value, other) }
}

#[inline(always)]
unsafe fn position(launch: &abi::Rowwise, index: usize, width: usize) -> Option<usize> {
    // SAFETY: the caller's promise.
    let word = unsafe { bytes(launch.indices.at(index * launch.index_step as usize * 4), 4) };
    let given = bytemuck::pod_read_unaligned::<i32>(word) as isize;
    Some(if given < 0 { width.wrapping_add_signed(given) } else { given as usize }).filter(|&at| at < width)
}
