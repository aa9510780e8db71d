//! The RMS norm of a sum, and narrow projections of it.

use std::ops::Range;

use bytemuck::cast;

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::isa::{LANES, Lanes};
use crate::cpu::memory::{bytes, load, store};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::{Float, Floats};
use crate::quant::zeroed;

/// One thread's rows of floats.
struct Buffers {
    /// Which row `sum` is.
    row: Option<usize>,
    sum: Vec<f32>,
    /// The first output.
    normalized: Vec<f32>,
    spare: Vec<f32>,
}

/// A unit of work is one of a row's projected channels, or a row if there are none. Each thread normalizes the row for
/// itself, which takes less time than waiting for another to. The one with a row's first unit stores it.
pub unsafe fn run(norm: &abi::Norm, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (rows, width) = (norm.rows as usize, norm.width as usize);
    let per_row = (norm.channels.iter().sum::<i32>() as usize).max(1);
    let grid = Grid::of_units(rows * per_row, rows * per_row * width * ELEMENT_COST);
    let buffers = || Ok(Buffers { row: None, sum: zeroed(width)?, normalized: zeroed(width)?, spare: zeroed(width)? });
    schedule::run(threads, grid, buffers, |buffers, _, units| {
        // SAFETY: the caller's promise, and each unit is one thread's.
        with_lanes!(variant, v => unsafe { run_units(v, norm, per_row, units, buffers) });
    })
}

#[inline(always)]
unsafe fn run_units<V: Lanes>(v: V, norm: &abi::Norm, per_row: usize, units: Range<usize>, buffers: &mut Buffers) {
    let (float, width) = (float_of_code(norm.type_), norm.width as usize);
    let Buffers { row: held, sum, normalized, spare } = buffers;
    for unit in units {
        let (row, channel) = (unit / per_row, unit % per_row);
        // SAFETY: the caller's promise.
        unsafe {
            if held.replace(row) != Some(row) {
                add_up(v, norm, row, sum, [normalized, spare]);
                normalize(v, float, sum, (norm.gains[0], norm.epsilon), normalized);
            }
            if channel == 0 {
                store(v, float, normalized, norm.outputs[0], row * width);
                store(v, float, sum, norm.sum, row * width);
                for (&gain, output) in norm.gains.iter().zip(norm.outputs).skip(1) {
                    if gain != Pointer::NULL {
                        normalize(v, float, sum, (gain, norm.epsilon), spare);
                        store(v, float, spare, output, row * width);
                    }
                }
            }
            if norm.weights != Pointer::NULL {
                load(v, float_of_code(norm.weight_type), norm.weights, channel * width.next_multiple_of(8), spare);
                let bias =
                    Floats { kind: Float::F32, bytes: bytes(norm.biases, per_row * size_of::<f32>()) }.get(channel);
                let channels = norm.channels.map(|count| count as usize);
                let which = usize::from(channel >= channels[0]);
                let at = row * channels[which] + channel - which * channels[0];
                store(v, float, &[dot(v, normalized, spare) + bias], norm.projections[which], at);
            }
        }
    }
}

#[inline(always)]
unsafe fn add_up<V: Lanes>(v: V, norm: &abi::Norm, row: usize, sum: &mut [f32], [raw, scaled]: [&mut [f32]; 2]) {
    let float = float_of_code(norm.type_);
    let bias = abi::Term {
        values: norm.bias,
        rows: 1,
        stride: 0,
        scaling: abi::Scaling { factor: 1.0, ..Default::default() },
    };
    sum.fill(-0.0);
    for (index, term) in norm.terms.iter().chain([&bias]).enumerate().filter(|(_, term)| term.values != Pointer::NULL) {
        let abi::Scaling { gain, epsilon, factor } = term.scaling;
        // SAFETY: the caller's promise.
        unsafe {
            if index == 2 {
                normalize(v, float, sum, (norm.inner.gain, norm.inner.epsilon), scaled);
                sum.iter_mut().zip(&*scaled).for_each(|(sum, value)| *sum = value * norm.inner.factor);
            }
            load(v, float, term.values, row % term.rows as usize * term.stride as usize, raw);
            if gain != Pointer::NULL {
                normalize(v, float, raw, (gain, epsilon), scaled);
            }
        }
        for (sum, value) in sum.iter_mut().zip(if gain == Pointer::NULL { &*raw } else { &*scaled }) {
            *sum += value * factor;
        }
    }
}

#[inline(always)]
unsafe fn normalize<V: Lanes>(v: V, float: Float, values: &[f32], (gain, epsilon): (Pointer, f32), out: &mut [f32]) {
    let factor = (dot(v, values, values) / values.len() as f32 + epsilon).sqrt().recip();
    // SAFETY: the caller's promise.
    unsafe { load(v, float, gain, 0, out) };
    for (gain, value) in out.iter_mut().zip(values) {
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
