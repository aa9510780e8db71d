//! A trial for each compiled form of map, norm, gather and attention.

use super::trial::{Trial, bound_of, compare};
use crate::backend::{Backend, Context, Pointer, Stream, Work, abi, type_code};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::Gpu;

const ROWS: usize = 3;
/// Several warps' worth. Only the first row is aligned, and each ends in a partial vector.
const WIDTH: usize = 602;
const EPSILON: f32 = 0.1;

type Setup = fn(&mut Trial) -> Result<Work>;

/// Each with its number of runs.
const TRIALS: [(&str, Setup, usize); 11] = [
    ("map", map, 1),
    ("norm", |trial| norm(trial, 0), 1),
    ("norm with a router", |trial| norm(trial, 7), 1),
    ("gather", gather, 1),
    ("attention (decode, head size 64)", |trial| attention(trial, 1, 64), 1),
    ("attention (decode, head size 128)", |trial| attention(trial, 1, 128), 1),
    ("attention (prefill, head size 64)", |trial| attention(trial, 40, 64), 1),
    ("attention (prefill, head size 128)", |trial| attention(trial, 40, 128), 1),
    ("attention (long prefill, head size 64)", |trial| attention(trial, 140, 64), 1),
    ("attention (long prefill, head size 128)", |trial| attention(trial, 140, 128), 1),
    ("attention (replayed decode, head size 64)", |trial| attention(trial, 1, 64), 2),
];

pub fn check(gpu: &Gpu) -> Result<()> {
    for float in [Float::F16, Float::Bf16, Float::F32] {
        for (name, setup, runs) in TRIALS {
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
    Ok(Work::Kernel(Box::new(abi::Map {
        left: trial.input(ROWS * WIDTH)?,
        right: trial.input(WIDTH)?,
        output: trial.output("product", ROWS, WIDTH)?,
        sizes: [ROWS as i64, WIDTH as i64, 0, 0, 0, 0],
        left_strides: [WIDTH as i64, 1, 0, 0, 0, 0],
        right_strides: [0, 1, 0, 0, 0, 0],
        rank: 2,
        function: abi::MUL,
        input_type: type_code(trial.float),
        output_type: type_code(trial.float),
    })))
}

/// With any `experts`, it has a router.
fn norm(trial: &mut Trial, experts: usize) -> Result<Work> {
    let mut norm = abi::Norm {
        input: trial.input(ROWS * WIDTH)?,
        skip: trial.input(ROWS * WIDTH)?,
        gain: trial.input(WIDTH)?,
        output: trial.output("output", ROWS, WIDTH)?,
        sum: trial.output("sum", ROWS, WIDTH)?,
        rows: ROWS as i64,
        skip_rows: ROWS as i64,
        width: WIDTH as i32,
        type_: type_code(trial.float),
        input_scale: 1.0,
        skip_scale: 0.5,
        epsilon: EPSILON,
        experts: experts as i32,
        ..abi::Norm::default()
    };
    if experts > 0 {
        let table = Float::F32.encode((0..experts * (WIDTH + 1)).map(|_| trial.random.number()));
        norm.router = trial.upload(&table)?;
        norm.logits = trial.output("logits", ROWS, experts)?;
    }
    Ok(Work::Kernel(Box::new(norm)))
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

/// One sequence with one key head, whose context spans several tiles. A decode step appends to a shared cache and splits
/// its context. A prefill slides a window cache. A long one has no soft cap, so that it suits Hopper's kernel.
fn attention(trial: &mut Trial, tokens: usize, head_dim: usize) -> Result<Work> {
    const HEADS: usize = 2;
    const LENGTH: usize = 150;
    let is_decode = tokens == 1;
    let capacity = if is_decode { LENGTH + 10 } else { 100 };
    let mut cache = |name| {
        let held = (LENGTH - tokens) * head_dim;
        let past =
            trial.random.floats(capacity * head_dim, |index, value| if index < held { 2.0 * value } else { f32::NAN });
        match is_decode {
            true => trial.updated(name, past, LENGTH, head_dim).map(|shared| (shared, shared)),
            false => Ok((trial.upload(&past)?, trial.output(name, capacity, head_dim)?)),
        }
    };
    let (past_key, present_key) = cache("keys")?;
    let (past_value, present_value) = cache("values")?;
    let stride = (HEADS + 2) * head_dim;
    let query = trial.input(tokens * stride)?;
    let head_bytes = head_dim * trial.float.bytes();
    Ok(Work::Kernel(Box::new(abi::Attention {
        query,
        key: query.at(HEADS * head_bytes),
        value: query.at((HEADS + 1) * head_bytes),
        past_key,
        past_value,
        present_key,
        present_value,
        last_positions: trial.upload(&(LENGTH as i32 - 1).to_le_bytes())?,
        cosines: trial.input(LENGTH * head_dim / 2)?,
        sines: trial.input(LENGTH * head_dim / 2)?,
        query_gain: trial.input(head_dim)?,
        key_gain: trial.input(head_dim)?,
        sinks: trial.input(HEADS)?,
        output: trial.output("output", tokens * HEADS, head_dim)?,
        query_stride: stride as i64,
        key_stride: stride as i64,
        type_: type_code(trial.float),
        batch: 1,
        tokens: tokens as i32,
        heads: HEADS as i32,
        kv_heads: 1,
        head_dim: head_dim as i32,
        past_capacity: capacity as i32,
        capacity: capacity as i32,
        max_length: LENGTH as i32,
        window: capacity as i32,
        window_cache: (!is_decode).into(),
        rotary_size: head_dim as i32,
        scale: 4.0 / (head_dim as f32).sqrt(),
        softcap: if tokens < 128 { 8.0 } else { 0.0 },
        query_epsilon: EPSILON,
        key_epsilon: EPSILON,
        ..abi::Attention::default()
    })))
}
