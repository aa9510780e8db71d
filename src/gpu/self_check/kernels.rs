//! Runs a trial for each compiled form of a decoder's kernels.

use super::trial::{Trial, bound_of, compare};
use super::{attention, norm, recurrent};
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

const TRIALS: &[Form] = &[("map", map, 1), ("gather", gather, 1)];

pub fn check(gpu: &Gpu) -> Result<()> {
    for float in [Float::F16, Float::Bf16, Float::F32] {
        for (name, setup, runs) in [TRIALS, norm::TRIALS, attention::TRIALS, recurrent::TRIALS].concat() {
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
