//! Looks up entries of a table, and expands them if it is quantized.

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::Variant;
use crate::error::Result;
use crate::float::Floats;
use crate::quant::{Code, zeroed};

pub unsafe fn run(gather: &abi::Gather, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let float = float_of_code(gather.type_);
    let [outer, entries, count, width] =
        [gather.outer, gather.entries, gather.count, gather.width].map(|size| size as usize);
    let row_bytes = width * float.bytes();
    // SAFETY: the caller's promise.
    let indices: &[i32] = bytemuck::cast_slice(unsafe { bytes(gather.indices, count * size_of::<i32>()) });
    let line = gather.line as usize;
    let grid = Grid::of_units(outer * count, outer * count * width * ELEMENT_COST);
    schedule::run(
        threads,
        grid,
        || zeroed::<f32>(line),
        |values, _, rows| {
            for row in rows {
                // SAFETY: the caller's promise, and each row is one thread's.
                let output = unsafe { bytes_mut(gather.output.at(row * row_bytes), row_bytes) };
                let index = i64::from(indices[row % count]);
                let position = if index < 0 { index + gather.entries } else { index };
                if !(0..gather.entries).contains(&position) {
                    output.fill(0);
                    continue;
                }
                let entry = row / count * entries + position as usize;
                if gather.bits == 0 {
                    // SAFETY: the caller's promise, and the entry is in the table.
                    output.copy_from_slice(unsafe { bytes(gather.table.at(entry * row_bytes), row_bytes) });
                    continue;
                }
                for (index, output) in output.chunks_mut(line * float.bytes()).enumerate() {
                    // SAFETY: likewise.
                    unsafe { expand(gather, entry * (width / line) + index, values) };
                    variant.narrow(float, values, output);
                }
            }
        },
    )
}

/// Fills `out` with the quantized table's line at `index`.
unsafe fn expand(gather: &abi::Gather, index: usize, out: &mut [f32]) {
    let code = match gather.bits {
        2 => Code::Int2,
        4 => Code::Int4,
        _ => Code::Int8,
    };
    let (kind, block) = (float_of_code(gather.type_), gather.block as usize);
    let blocks = out.len().div_ceil(block);
    // SAFETY: the caller's promise.
    let line_of = |array: Pointer, size: usize| unsafe { bytes(array.at(index * size), size) };
    let codes = line_of(gather.table, (out.len() * code.bits()).div_ceil(8));
    let scales = Floats { kind, bytes: line_of(gather.scales, blocks * kind.bytes()) };
    let zeros = (gather.zeros != Pointer::NULL).then(|| line_of(gather.zeros, (blocks * code.bits()).div_ceil(8)));
    for (group, values) in out.chunks_mut(block).enumerate() {
        let zero = f32::from(zeros.map_or(code.midpoint(), |zeros| code.unpack(zeros, group)));
        let scale = scales.get(group);
        for (at, value) in values.iter_mut().enumerate() {
            *value = (f32::from(code.unpack(codes, group * block + at)) - zero) * scale;
        }
    }
}
