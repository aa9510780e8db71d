//! Each head times a matrix of its own. A tile is 16 dot products, of one token or of four.

use bytemuck::cast;

use crate::backend::{Threads, abi, float_of_code};
use crate::cpu::convert::{load, narrow, widen};
use crate::cpu::isa::{LANES, Lanes};
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::Float;
use crate::quant::zeroed;

const COLUMNS: usize = abi::HEAD_PADDING as usize;
const TOKENS: usize = 4;

/// A unit of work is a few tokens times [`COLUMNS`] columns of a head. Neighbouring units share their weights.
pub unsafe fn run(launch: &abi::HeadProduct, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let [tokens, heads, depth, width] = [launch.tokens, launch.heads, launch.depth, launch.width].map(|n| n as usize);
    let (bands, slabs) = (tokens.div_ceil(TOKENS), heads * width.div_ceil(COLUMNS));
    let grid = Grid::of_units(slabs * bands, tokens * heads * depth * width);
    let inputs = || zeroed::<f32>(TOKENS * depth.next_multiple_of(COLUMNS));
    schedule::run(threads, grid, inputs, |inputs, _, units| {
        with_lanes!(variant, v => for unit in units {
            // SAFETY: the caller's promise, and each unit is one thread's.
            unsafe { run_unit(v, launch, unit / bands, unit % bands * TOKENS, inputs) };
        });
    })
}

#[inline(always)]
unsafe fn run_unit<V: Lanes>(v: V, launch: &abi::HeadProduct, slab: usize, first: usize, inputs: &mut [f32]) {
    let [tokens, heads, depth, width] = [launch.tokens, launch.heads, launch.depth, launch.width].map(|n| n as usize);
    let (float, line, count) = (float_of_code(launch.type_), inputs.len() / TOKENS, TOKENS.min(tokens - first));
    let (size, slabs) = (float.bytes(), width.div_ceil(COLUMNS));
    let (head, column) = (slab / slabs, slab % slabs * COLUMNS);
    let rows = (first..first + count).map(|token| token * heads + head);
    for (row, input) in rows.clone().zip(inputs.chunks_mut(line)) {
        // SAFETY: the caller's promise.
        widen(
            v,
            float,
            unsafe { bytes(launch.input.at(row * launch.input_stride as usize * size), depth * size) },
            input,
        );
    }
    // SAFETY: the caller's promise.
    let weights = unsafe { bytes(launch.weights.at(slab * COLUMNS * line * size), COLUMNS * line * size) };
    let mut sums = [[0.0; COLUMNS]; TOKENS];
    match float {
        Float::F32 => multiply(v, Float::F32, inputs, count, weights, &mut sums),
        Float::F16 => multiply(v, Float::F16, inputs, count, weights, &mut sums),
        Float::Bf16 => multiply(v, Float::Bf16, inputs, count, weights, &mut sums),
    }
    for (row, sums) in rows.zip(&sums) {
        let output = launch.output.at((row * width + column) * size);
        // SAFETY: the caller's promise.
        narrow(v, float, sums, unsafe { bytes_mut(output, COLUMNS.min(width - column) * size) });
    }
}

#[inline(always)]
fn multiply<V: Lanes>(v: V, float: Float, inputs: &[f32], count: usize, weights: &[u8], sums: &mut [[f32; COLUMNS]]) {
    if count == 1 {
        tiles::<V, 1>(v, float, inputs, weights, sums);
    } else {
        tiles::<V, TOKENS>(v, float, inputs, weights, sums);
    }
}

#[inline(always)]
fn tiles<V: Lanes, const ROWS: usize>(v: V, float: Float, inputs: &[f32], weights: &[u8], sums: &mut [[f32; COLUMNS]]) {
    let (inputs, wide) = (inputs.as_chunks::<LANES>().0, LANES / ROWS);
    let line = inputs.len() / TOKENS;
    for first in (0..COLUMNS).step_by(wide) {
        let mut tile = [v.splat(0.0); LANES];
        for step in 0..line {
            for column in 0..wide {
                let weight = load(v, float, weights, (first + column) * line + step);
                for row in 0..ROWS {
                    let sum = &mut tile[row * wide + column];
                    *sum = v.mul_add(cast(inputs[row * line + step]), weight, *sum);
                }
            }
        }
        for (sums, totals) in sums.iter_mut().zip(cast::<_, [f32; LANES]>(v.sum_each(&tile)).chunks(wide)) {
            sums[first..][..wide].copy_from_slice(totals);
        }
    }
}
