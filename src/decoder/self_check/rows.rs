//! The trials of map, norm and gather.

use super::bench::{Bench, normalize};
use crate::error::Result;
use crate::float::Float;
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, type_code};

const ROWS: usize = 3;
/// Several warps' worth. Only the first row is aligned, and each ends in a partial vector.
const WIDTH: usize = 602;

pub fn check_map(bench: &mut Bench) -> Result<()> {
    let (left, right) = (bench.random(ROWS * WIDTH), bench.random(WIDTH));
    let output = bench.room(left.len())?;
    let map = abi::Map {
        left: bench.upload(&left)?,
        right: bench.upload(&right)?,
        output,
        sizes: [ROWS as i64, WIDTH as i64, 0, 0, 0, 0],
        left_strides: [WIDTH as i64, 1, 0, 0, 0, 0],
        right_strides: [0, 1, 0, 0, 0, 0],
        rank: 2,
        function: abi::MUL,
        input_type: type_code(bench.float),
        output_type: type_code(bench.float),
    };
    bench.launch(&Kernel::Map(map))?;
    let expected = Vec::from_iter(left.iter().zip(right.iter().cycle()).map(|(left, right)| left * right));
    bench.expect("product", output, &expected, WIDTH)
}

/// With any `experts`, it has a router.
pub fn check_norm(bench: &mut Bench, experts: usize) -> Result<()> {
    let (table, logits) = (bench.random(experts * (WIDTH + 1)), bench.room(ROWS * experts)?);
    let router = bench.upload_bytes(&Float::F32.encode(table.iter().copied()))?;
    let [router, logits] = if experts > 0 { [router, logits] } else { [Pointer::NULL; 2] };
    let (input, skip, gain) = (bench.random(ROWS * WIDTH), bench.random(ROWS * WIDTH), bench.random(WIDTH));
    let (output, sum, epsilon) = (bench.room(input.len())?, bench.room(input.len())?, 0.1);
    let norm = abi::Norm {
        input: bench.upload(&input)?,
        skip: bench.upload(&skip)?,
        bias: Pointer::NULL,
        gain: bench.upload(&gain)?,
        output,
        sum,
        router,
        logits,
        rows: ROWS as i64,
        skip_rows: ROWS as i64,
        width: WIDTH as i32,
        graph_type: type_code(bench.float),
        input_scale: 1.0,
        skip_scale: 0.5,
        epsilon,
        experts: experts as i32,
    };
    bench.launch(&Kernel::Norm(norm))?;
    let sums = Vec::from_iter(input.iter().zip(&skip).map(|(input, skip)| input + skip * 0.5));
    bench.expect("sum", sum, &sums, WIDTH)?;
    let expected = Vec::from_iter(sums.chunks(WIDTH).flat_map(|row| normalize(row, &gain, epsilon)));
    bench.expect("output", output, &expected, WIDTH)?;
    if experts == 0 {
        return Ok(());
    }
    let logit = |index: usize| {
        let (row, expert) = (&expected[index / experts * WIDTH..][..WIDTH], index % experts);
        row.iter().zip(&table[expert * WIDTH..]).map(|(x, weight)| x * weight).sum::<f32>()
            + table[experts * WIDTH + expert]
    };
    bench.expect("logits", logits, &Vec::from_iter((0..ROWS * experts).map(logit)), experts)
}

pub fn check_gather(bench: &mut Bench) -> Result<()> {
    const BLOCK: usize = 32;
    const INDICES: [i32; 2] = [2, 0];
    let blocks = WIDTH.div_ceil(BLOCK);
    let codes = Vec::from_iter((0..ROWS * WIDTH / 2).map(|index| (index * 37) as u8));
    let (scales, output) = (bench.random(ROWS * blocks), bench.room(INDICES.len() * WIDTH)?);
    let gather = abi::Gather {
        table: bench.upload_bytes(&codes)?,
        scales: bench.upload(&scales)?,
        zeros: Pointer::NULL,
        indices: bench.upload_bytes(INDICES.map(i32::to_le_bytes).as_flattened())?,
        output,
        outer: 1,
        entries: ROWS as i64,
        count: INDICES.len() as i64,
        width: WIDTH as i64,
        graph_type: type_code(bench.float),
        bits: 4,
        line: WIDTH as i32,
        block: BLOCK as i32,
    };
    bench.launch(&Kernel::Gather(gather))?;
    let element = |index: usize| {
        let (row, column) = (INDICES[index / WIDTH] as usize, index % WIDTH);
        let code = (codes[(row * WIDTH + column) / 2] >> (column % 2 * 4)) & 15;
        (f32::from(code) - 8.0) * scales[row * blocks + column / BLOCK]
    };
    bench.expect("output", output, &Vec::from_iter((0..INDICES.len() * WIDTH).map(element)), WIDTH)
}
