//! The trials of the recurrent kernels.

use super::kernels::{EPSILON, Form, ROWS};
use super::trial::Trial;
use crate::backend::{Pointer, Work, abi, type_code};
use crate::error::Result;
use crate::float::Float;

pub const TRIALS: &[Form] = &[
    ("a recurrent step", |trial| recurrence(trial, &[1], VALUE_SIZE, true, false), 3),
    ("a packed recurrent step", |trial| recurrence(trial, &[1, 1], 3 * VALUE_SIZE, true, false), 3),
    ("a key-major recurrence", |trial| recurrence(trial, &[ROWS], VALUE_SIZE, true, true), 1),
    ("a packed recurrence in chunks", |trial| recurrence(trial, &[1, CHUNKED], VALUE_SIZE, true, false), 1),
    ("a plain recurrence in chunks", |trial| recurrence(trial, &[CHUNKED], VALUE_SIZE, false, false), 1),
    ("decay gate", decay_gate, 1),
];

const CHUNKED: usize = abi::CHUNK_TOKENS as usize + 3;
const HEADS: usize = 2;
const KEY_SIZE: usize = 40;
const VALUE_SIZE: usize = 24;
const TAPS: usize = abi::MAX_TAPS as usize;

fn floats(trial: &mut Trial, count: usize) -> Vec<u8> {
    Float::F32.encode((0..count).map(|_| trial.random.number()))
}

fn table(trial: &mut Trial, count: usize) -> Result<Pointer> {
    let bytes = floats(trial, count);
    trial.upload(&bytes)
}

/// None for one sequence. Two read the pool's last slot, and each writes that of its own index.
fn packing(trial: &mut Trial, lengths: &[usize]) -> Result<abi::Packing> {
    let &[first, second] = lengths else { return Ok(abi::Packing { slots: 1, ..abi::Packing::default() }) };
    Ok(abi::Packing {
        cumulative: trial.upload(bytemuck::cast_slice(&[0, first as i32, (first + second) as i32]))?,
        states: trial.upload(bytemuck::cast_slice(&[2_i32, 0, 2, 1]))?,
        slots: 3,
        is_decode: (first + second == 2).into(),
        is_older: 0,
    })
}

/// With a convolution before it and a norm after it. Both states are updated in place.
fn recurrence(
    trial: &mut Trial,
    lengths: &[usize],
    value_size: usize,
    corrects: bool,
    key_major: bool,
) -> Result<Work> {
    let (float, type_, width) = (trial.float, type_code(trial.float), HEADS * value_size);
    let (packing, batch, tokens) = (packing(trial, lengths)?, lengths.len() as i32, lengths.iter().sum::<usize>());
    let slots = packing.slots as usize;
    let channels = 2 * KEY_SIZE + width;
    let mut by_token =
        |width: usize| trial.input(tokens * width).map(|data| abi::ByToken { data, stride: width as i64 });
    let [input, gate, decay, rate] = [by_token(channels)?, by_token(width)?, by_token(HEADS)?, by_token(HEADS)?];
    let history = trial.random.floats(slots * (TAPS - 1) * channels, |_, value| value);
    let history = trial.updated("history", history, slots * (TAPS - 1), channels)?;
    let state = floats(trial, slots * width * KEY_SIZE);
    let state = trial.updated_as(Float::F32, "state", state, slots * HEADS, KEY_SIZE * value_size)?;
    let (convolved, output) = (trial.input(tokens * channels)?, trial.input(tokens * width)?);
    let part = |first: usize| abi::ByToken { data: convolved.at(first * float.bytes()), ..input };
    Ok(Work::Kernel(Box::new(abi::Recurrence {
        packing,
        convolution: abi::Convolution {
            packing,
            input,
            table: table(trial, (TAPS + 1) * channels)?,
            past: history,
            present: history,
            output: convolved,
            type_,
            batch,
            tokens: tokens as i32,
            channels: channels as i32,
            taps: TAPS as i32,
            channels_last: 1,
            state_channels_last: (!key_major).into(),
            silu: 1,
            ..abi::Convolution::default()
        },
        norm: abi::GatedNorm {
            input: output,
            gate,
            gain: trial.input(value_size)?,
            output: trial.output("output", tokens, width)?,
            rows: tokens as i64,
            groups: HEADS as i32,
            width: value_size as i32,
            type_,
            sigmoid: 0,
            epsilon: EPSILON,
        },
        query: part(0),
        key: part(KEY_SIZE),
        value: part(2 * KEY_SIZE),
        decay,
        rate,
        scales: table(trial, HEADS)?,
        biases: table(trial, HEADS)?,
        past: state,
        present: state,
        output,
        type_,
        gate_type: type_,
        state_type: abi::F32,
        batch,
        tokens: tokens as i32,
        heads: HEADS as i32,
        query_heads: 1,
        key_heads: 1,
        key_size: KEY_SIZE as i32,
        value_size: value_size as i32,
        key_major: key_major.into(),
        corrects: corrects.into(),
        decay_form: abi::DECAY_LOG_SCALED,
        rate_form: abi::RATE_SIGMOID,
        epsilon: EPSILON,
        key_scale: 1.0,
        scale: 1.0,
        ..abi::Recurrence::default()
    })))
}

fn decay_gate(trial: &mut Trial) -> Result<Work> {
    Ok(Work::Kernel(Box::new(abi::DecayGate {
        decay_input: trial.input(ROWS * HEADS)?,
        rate_input: trial.input(ROWS * HEADS)?,
        biases: table(trial, HEADS)?,
        scales: table(trial, HEADS)?,
        decay: trial.output("decay", ROWS, HEADS)?,
        rate: trial.output("rate", ROWS, HEADS)?,
        rows: ROWS as i64,
        heads: HEADS as i32,
        type_: type_code(trial.float),
    })))
}
