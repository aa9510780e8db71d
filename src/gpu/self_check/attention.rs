//! The trials of the attention kernels.

use super::kernels::{EPSILON, Form};
use super::trial::Trial;
use crate::backend::{Work, abi, type_code};
use crate::error::Result;

/// A head of this size has one cache for its keys and its values.
const LATENT: usize = 576;

pub const TRIALS: &[Form] = &[
    ("attention (decode, head size 64)", |trial| attention(trial, 1, 64), 1),
    ("attention (decode, head size 128)", |trial| attention(trial, 1, 128), 1),
    ("attention (prefill, head size 64)", |trial| attention(trial, 40, 64), 1),
    ("attention (prefill, head size 128)", |trial| attention(trial, 40, 128), 1),
    ("attention (long prefill, head size 64)", |trial| attention(trial, 140, 64), 1),
    ("attention (long prefill, head size 128)", |trial| attention(trial, 140, 128), 1),
    ("attention (decode, head size 256)", |trial| attention(trial, 1, 256), 1),
    ("attention (decode, head size 512)", |trial| attention(trial, 1, 512), 1),
    ("attention (decode, latent)", |trial| attention(trial, 1, LATENT), 1),
    ("attention (prefill, head size 256)", |trial| attention(trial, 10, 256), 1),
    ("attention (long prefill, head size 256)", |trial| attention(trial, 33, 256), 1),
    ("attention (long prefill, head size 512)", |trial| attention(trial, 33, 512), 1),
    ("attention (long prefill, latent)", |trial| attention(trial, 33, LATENT), 1),
    ("attention (replayed decode, head size 64)", |trial| attention(trial, 1, 64), 2),
    ("attention (replayed paged decode, head size 64)", |trial| paged(trial, [1, 1], 64), 2),
    ("attention (paged mixed step, head size 64)", |trial| paged(trial, [1, 33], 64), 1),
    ("attention (paged mixed step, head size 128)", |trial| paged(trial, [1, 33], 128), 1),
];

/// One sequence with one key head, whose context spans several tiles. A decode step appends to a shared cache and splits
/// its context. A prefill slides a window cache. A long one has no soft cap, so that it suits Hopper's kernel.
fn attention(trial: &mut Trial, tokens: usize, head_dim: usize) -> Result<Work> {
    let (heads, length, rotary_size) = if head_dim <= 128 { (2, 150, head_dim) } else { (4, 72, 64) };
    let is_decode = tokens == 1;
    let capacity = if is_decode { length + 10 } else { length * 2 / 3 };
    let mut cache = |name| {
        let held = (length - tokens) * head_dim;
        let past =
            trial.random.floats(capacity * head_dim, |index, value| if index < held { 2.0 * value } else { f32::NAN });
        match is_decode {
            true => trial.updated(name, past, length, head_dim).map(|shared| (shared, shared)),
            false => Ok((trial.upload(&past)?, trial.output(name, capacity, head_dim)?)),
        }
    };
    let (past_key, present_key) = cache("keys")?;
    let (past_value, present_value) = if head_dim == LATENT { (past_key, present_key) } else { cache("values")? };
    // The rows overlap, so that the widest fit a trial's memory.
    let stride = heads * head_dim;
    let query = trial.input(tokens * stride + 2 * head_dim)?;
    let head_bytes = head_dim * trial.float.bytes();
    Ok(Work::Kernel(Box::new(abi::Attention {
        query,
        key: query.at(heads * head_bytes),
        value: query.at((heads + 1) * head_bytes),
        past_key,
        past_value,
        present_key,
        present_value,
        last_positions: trial.upload(&(length as i32 - 1).to_le_bytes())?,
        cosines: trial.input(length * rotary_size / 2)?,
        sines: trial.input(length * rotary_size / 2)?,
        query_gain: trial.input(head_dim)?,
        key_gain: trial.input(head_dim)?,
        value_gain: trial.input(head_dim)?,
        gate: query.at(head_bytes),
        sinks: trial.input(heads)?,
        output: trial.output("output", tokens * heads, head_dim)?,
        query_stride: stride as i64,
        key_stride: stride as i64,
        value_stride: stride as i64,
        gate_stride: stride as i64,
        type_: type_code(trial.float),
        batch: 1,
        tokens: tokens as i32,
        heads: heads as i32,
        kv_heads: 1,
        head_dim: head_dim as i32,
        value_dim: head_dim as i32,
        past_capacity: capacity as i32,
        capacity: capacity as i32,
        max_length: length as i32,
        window: capacity as i32,
        window_cache: (!is_decode).into(),
        rotary_size: rotary_size as i32,
        scale: 4.0 / (head_dim as f32).sqrt(),
        softcap: if tokens * heads < abi::HOPPER_TILE as usize { 8.0 } else { 0.0 },
        query_epsilon: EPSILON,
        key_epsilon: EPSILON,
        value_epsilon: EPSILON,
        ..abi::Attention::default()
    })))
}

/// Two sequences with two key heads, whose pages are out of order, and whose windows start inside a page. A mixed step
/// suits Hopper's kernel.
fn paged(trial: &mut Trial, tokens: [i32; 2], head_dim: usize) -> Result<Work> {
    const TABLE: [[i32; 3]; 2] = [[-1, 4, 1], [3, 0, 2]];
    let (pasts, window, pages) = ([66, 61], 35, 5);
    let (heads, kv_heads, size, length) = (8, 2, 32, 96);
    let (all_tokens, stride, head_bytes) = (tokens[0] + tokens[1], heads * head_dim, head_dim * trial.float.bytes());
    let mut pool = |name| {
        let rows = pages * size * kv_heads;
        let values = trial.random.floats(rows * head_dim, |_, value| 2.0 * value);
        trial.updated(name, values, rows, head_dim)
    };
    let keys = pool("keys")?;
    let values = pool("values")?;
    let query = trial.input((all_tokens as usize + 1) * stride)?;
    Ok(Work::Kernel(Box::new(abi::Attention {
        query,
        key: query.at(3 * head_bytes),
        value: query.at(5 * head_bytes),
        past_key: keys,
        past_value: values,
        present_key: keys,
        present_value: values,
        cosines: trial.input(length * 16)?,
        sines: trial.input(length * 16)?,
        sinks: trial.input(heads)?,
        output: trial.output("output", all_tokens as usize * heads, head_dim)?,
        pages: abi::Pages {
            cumulative: trial.upload(bytemuck::cast_slice(&[0, tokens[0], all_tokens]))?,
            past_lengths: trial.upload(bytemuck::cast_slice::<i32, _>(&pasts))?,
            table: trial.upload(bytemuck::cast_slice(&TABLE))?,
            count: pages as i32,
            size: size as i32,
            table_width: TABLE[0].len() as i32,
            heads_first: (head_dim == 64).into(),
            packed_decode: (all_tokens == 2).into(),
            ..abi::Pages::default()
        },
        query_stride: stride as i64,
        key_stride: stride as i64,
        value_stride: stride as i64,
        type_: type_code(trial.float),
        batch: 2,
        tokens: all_tokens,
        heads: heads as i32,
        kv_heads: kv_heads as i32,
        head_dim: head_dim as i32,
        value_dim: head_dim as i32,
        past_capacity: (size * TABLE[0].len()) as i32,
        capacity: (size * TABLE[0].len()) as i32,
        max_length: length as i32,
        window,
        rotary_size: 32,
        rotary_offset: 8,
        scale: 4.0 / (head_dim as f32).sqrt(),
        ..abi::Attention::default()
    })))
}
