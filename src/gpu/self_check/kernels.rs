//! Runs a trial for each compiled form of a decoder's kernels.

use super::trial::{Trial, bound_of, compare};
use super::{attention, norm, recurrent, sample};
use crate::backend::{Backend, Context, Pointer, Stream, Work, abi, type_code};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::Gpu;

pub const ROWS: usize = 3;
/// Several warps' worth. Only the first row is aligned, and each ends in a partial vector.
pub const WIDTH: usize = 602;
pub const EPSILON: f32 = 0.1;

/// A name, the launch, and its number of runs.
pub type Form = (&'static str, fn(&mut Trial) -> Result<Work>, usize);

const TRIALS: &[Form] = &[
    ("map", map, 1),
    ("gather", gather, 1),
    ("softmax", softmax, 1),
    ("rotary", rotary, 1),
    ("head product (decode)", |trial| head_product(trial, 1), 1),
    ("head product (prefill)", |trial| head_product(trial, 40), 1),
];

pub fn check(gpu: &Gpu) -> Result<()> {
    sample::check_uploads(gpu.device)?;
    for float in [Float::F16, Float::Bf16, Float::F32] {
        for (name, setup, runs) in [attention::TRIALS, recurrent::TRIALS, norm::TRIALS, sample::TRIALS, TRIALS].concat()
        {
            let run = |backend: &dyn Backend, stream: Stream| {
                let mut trial = Trial::new(backend, Context::on(stream), float)?;
                let work = setup(&mut trial)?;
                trial.run(name, work, runs)
            };
            let expected = run(&Cpu, Stream(0))?;
            let found = run(gpu, gpu.device.stream()?)?;
            compare(&found, &expected, bound_of(float))
                .map_err(|error| error.within(format!("{name} in {float:?}")))?;
        }
    }
    Ok(())
}

fn map(trial: &mut Trial) -> Result<Work> {
    let output = trial.output("product", ROWS, WIDTH)?;
    let steps = [0, 1, abi::MAP_SIGMOID, abi::MAP_MUL];
    let mut map = abi::Map::new(&steps, &[ROWS, WIDTH], (output, trial.float));
    map.inputs[0] = abi::MapInput::new(trial.input(ROWS * WIDTH)?, trial.float, [WIDTH, 1]);
    map.inputs[1] = abi::MapInput::new(trial.input(WIDTH)?, trial.float, [0, 1]);
    Ok(Work::Kernel(Box::new(map)))
}

fn gather(trial: &mut Trial) -> Result<Work> {
    const BLOCK: usize = 32;
    const INDICES: [i32; 2] = [2, 0];
    let codes = trial.random.bytes(ROWS * WIDTH / 2);
    Ok(Work::Kernel(Box::new(abi::Gather {
        table: trial.upload(&codes)?,
        scales: trial.input(ROWS * WIDTH.div_ceil(BLOCK))?,
        zeros: Pointer::NULL,
        indices: trial.upload(bytemuck::cast_slice(&INDICES))?,
        output: trial.output("output", INDICES.len(), WIDTH)?,
        outer: 1,
        entries: ROWS as i64,
        count: INDICES.len() as i64,
        width: WIDTH as i64,
        type_: type_code(trial.float),
        bits: 4,
        line: WIDTH as i32,
        block: BLOCK as i32,
    })))
}

fn softmax(trial: &mut Trial) -> Result<Work> {
    Ok(Work::Kernel(Box::new(abi::Rowwise {
        input: trial.input(ROWS * WIDTH)?,
        output: trial.output("output", ROWS, WIDTH)?,
        rows: ROWS as i64,
        input_stride: WIDTH as i64,
        width: WIDTH as i32,
        function: abi::ROW_SOFTMAX,
        type_: type_code(trial.float),
        ..Default::default()
    })))
}

fn rotary(trial: &mut Trial) -> Result<Work> {
    const PAIRS: i32 = 16;
    const POSITIONS: [i32; ROWS] = [2, 0, 1];
    Ok(Work::Kernel(Box::new(abi::Rotary {
        input: trial.input(ROWS * WIDTH)?,
        positions: trial.upload(bytemuck::cast_slice(&POSITIONS))?,
        cosines: trial.input(ROWS * PAIRS as usize)?,
        sines: trial.input(ROWS * PAIRS as usize)?,
        output: trial.output("output", ROWS, WIDTH)?,
        batch: 1,
        tokens: ROWS as i32,
        heads: 2,
        head_dim: WIDTH as i32 / 2,
        pairs: PAIRS,
        columns: PAIRS,
        sections: [PAIRS, 0, 0],
        type_: type_code(trial.float),
        ..Default::default()
    })))
}

fn head_product(trial: &mut Trial, tokens: usize) -> Result<Work> {
    const SIZE: usize = abi::HEAD_PADDING as usize;
    Ok(Work::Kernel(Box::new(abi::HeadProduct {
        input: trial.input(tokens * 2 * SIZE)?,
        weights: trial.input(2 * SIZE * SIZE)?,
        output: trial.output("output", tokens, 2 * SIZE)?,
        input_stride: SIZE as i64,
        tokens: tokens as i32,
        heads: 2,
        depth: SIZE as i32,
        width: SIZE as i32,
        type_: type_code(trial.float),
    })))
}
