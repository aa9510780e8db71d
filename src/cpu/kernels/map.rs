//! Element-wise formulas over strided inputs.

use crate::backend::{Threads, abi, float_of_code};
use crate::cpu::activation::{exp, gelu, sigmoid};
use crate::cpu::convert::widen;
use crate::cpu::isa::Lanes;
use crate::cpu::memory::{bytes, store};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::Floats;

/// The elements of the last axis that are taken at a time.
const CHUNK: usize = 512;

type Stack = [[f32; CHUNK]; abi::MAP_DEPTH as usize];

pub unsafe fn run(map: &abi::Map, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (&width, outer) = map.sizes[..map.rank as usize].split_last().expect("a map has an axis");
    let rows = outer.iter().product::<i64>() as usize;
    let chunks = (width as usize).div_ceil(CHUNK);
    let grid = Grid::of_units(rows * chunks, rows * width as usize * ELEMENT_COST);
    schedule::run(
        threads,
        grid,
        || Ok([[0.0; CHUNK]; _]),
        |stack, _, units| {
            with_lanes!(variant, v => for unit in units {
                // SAFETY: the caller's promise, and each chunk is one thread's.
                unsafe { map_chunk(v, map, unit / chunks, unit % chunks * CHUNK, stack) };
            });
        },
    )
}

#[inline(always)]
unsafe fn map_chunk<V: Lanes>(v: V, map: &abi::Map, row: usize, column: usize, stack: &mut Stack) {
    let count = CHUNK.min(map.sizes[map.rank as usize - 1] as usize - column);
    let mut depth = 0;
    for &step in &map.steps[..map.step_count as usize] {
        if let Some(input) = map.inputs.get(step as usize) {
            // SAFETY: the caller's promise.
            unsafe { read(v, map, input, row, column, &mut stack[depth][..count]) };
            depth += 1;
        } else if step < abi::MAP_ADD {
            unary(step, &mut stack[depth - 1][..count]);
        } else {
            depth -= 1;
            let (below, top) = stack.split_at_mut(depth);
            binary(step, &mut below[depth - 1][..count], &top[0]);
        }
    }
    let float = float_of_code(map.output_type);
    // SAFETY: the caller's promise.
    unsafe { store(v, float, &stack[0][..count], map.output, row * map.output_stride as usize + column) };
}

#[inline(always)]
fn unary(step: i32, values: &mut [f32]) {
    macro_rules! each {
        ($x:ident => $formula:expr) => {
            for value in values {
                let $x = *value;
                *value = $formula;
            }
        };
    }
    match step {
        abi::MAP_NEG => each!(x => -x),
        abi::MAP_RECIPROCAL => each!(x => x.recip()),
        abi::MAP_EXP => each!(x => x.exp()),
        abi::MAP_LOG => each!(x => x.ln()),
        abi::MAP_RELU => each!(x => if x < 0.0 { 0.0 } else { x }),
        abi::MAP_SIGMOID => each!(x => sigmoid(x)),
        abi::MAP_SOFTPLUS => each!(x => x.max(0.0) + (-x.abs()).exp().ln_1p()),
        abi::MAP_TANH => each!(x => tanh(x)),
        _ => each!(x => gelu(x)),
    }
}

/// Near zero the exponential would cancel, so the series serves there.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    let square = x * x;
    let series = -1.0 / 3.0 + square * (2.0 / 15.0 + square * (-17.0 / 315.0 + square * (62.0 / 2835.0)));
    let far = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if square < 0.1 { x + x * square * series } else { far }
}

#[inline(always)]
fn binary(step: i32, lefts: &mut [f32], rights: &[f32]) {
    for (left, &right) in lefts.iter_mut().zip(rights) {
        *left = match step {
            abi::MAP_ADD => *left + right,
            abi::MAP_SUB => *left - right,
            abi::MAP_MUL => *left * right,
            abi::MAP_DIV => *left / right,
            abi::MAP_AT_LEAST if *left < right => right,
            abi::MAP_AT_MOST if *left > right => right,
            _ => *left,
        };
    }
}

#[inline(always)]
unsafe fn read<V: Lanes>(v: V, map: &abi::Map, input: &abi::MapInput, mut row: usize, column: usize, out: &mut [f32]) {
    let last = map.rank as usize - 1;
    let stride = input.strides[last] as usize;
    let mut first = column * stride;
    for axis in (0..last).rev() {
        first += row % map.sizes[axis] as usize * input.strides[axis] as usize;
        row /= map.sizes[axis] as usize;
    }
    let kind = float_of_code(input.type_);
    // SAFETY: the caller's promise.
    let span = unsafe { bytes(input.array.at(first * kind.bytes()), ((out.len() - 1) * stride + 1) * kind.bytes()) };
    let floats = Floats { kind, bytes: span };
    match stride {
        0 => out.fill(floats.get(0)),
        1 => widen(v, kind, span, out),
        _ => out.iter_mut().enumerate().for_each(|(index, value)| *value = floats.get(index * stride)),
    }
}
