//! Element-wise functions with broadcasting.

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::activation::exp;
use crate::cpu::convert::{narrow, widen};
use crate::cpu::isa::Lanes;
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;

/// The elements of the last axis that are taken at a time.
const CHUNK: usize = 512;

pub unsafe fn run(map: &abi::Map, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (&width, outer) = map.sizes[..map.rank as usize].split_last().expect("a map has an axis");
    let rows = outer.iter().product::<i64>() as usize;
    let chunks = (width as usize).div_ceil(CHUNK);
    let grid = Grid::of_units(rows * chunks, rows * width as usize * ELEMENT_COST);
    schedule::run(
        threads,
        grid,
        || Ok([[0.0; CHUNK]; 2]),
        |buffers, _, units| {
            with_lanes!(variant, v => for unit in units {
                // SAFETY: the caller's promise, and each chunk is one thread's.
                unsafe { map_chunk(v, map, unit / chunks, unit % chunks * CHUNK, buffers) };
            });
        },
    )
}

#[inline(always)]
unsafe fn map_chunk<V: Lanes>(v: V, map: &abi::Map, row: usize, column: usize, buffers: &mut [[f32; CHUNK]; 2]) {
    let width = map.sizes[map.rank as usize - 1] as usize;
    let count = CHUNK.min(width - column);
    let [left, right] = buffers;
    let (left, right) = (&mut left[..count], &mut right[..count]);
    // SAFETY: the caller's promise.
    unsafe {
        read(v, map, (map.left, &map.left_strides), row, column, left);
        if map.right != Pointer::NULL {
            read(v, map, (map.right, &map.right_strides), row, column, right);
        }
    }
    for (left, &right) in left.iter_mut().zip(&*right) {
        *left = match map.function {
            abi::SIGMOID => 1.0 / (1.0 + exp(-*left)),
            abi::ADD => *left + right,
            abi::SUB => *left - right,
            abi::MUL => *left * right,
            _ => *left,
        };
    }
    let float = float_of_code(map.output_type);
    let output = map.output.at((row * width + column) * float.bytes());
    // SAFETY: the caller's promise.
    narrow(v, float, left, unsafe { bytes_mut(output, count * float.bytes()) });
}

#[inline(always)]
unsafe fn read<V: Lanes>(
    v: V,
    map: &abi::Map,
    (array, strides): (Pointer, &[i64]),
    mut row: usize,
    column: usize,
    out: &mut [f32],
) {
    let last = map.rank as usize - 1;
    let mut first = column * strides[last] as usize;
    for axis in (0..last).rev() {
        first += row % map.sizes[axis] as usize * strides[axis] as usize;
        row /= map.sizes[axis] as usize;
    }
    let float = float_of_code(map.input_type);
    let count = if strides[last] == 0 { 1 } else { out.len() };
    // SAFETY: the caller's promise.
    widen(v, float, unsafe { bytes(array.at(first * float.bytes()), count * float.bytes()) }, out);
    let repeated = out[0];
    out[count..].fill(repeated);
}
