//! A trial for each compiled form of attention: one sequence with one key head, whose context spans several tiles.

use std::fmt;

use super::bench::{Bench, normalize};
use crate::error::Result;
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, type_code};

const HEADS: usize = 2;
const LENGTH: usize = 150;
const SOFTCAP: f32 = 8.0;
const EPSILON: f32 = 0.1;

/// A decode step appends to a shared cache and splits its context. A prefill slides a window cache.
pub struct Sample {
    head_dim: usize,
    tokens: usize,
    /// Also the cache's capacity.
    window: usize,
    is_replayed: bool,
}

/// As in a region, kernels are recorded only once they have run.
pub const SAMPLES: [Sample; 5] = [
    Sample::decode(64),
    Sample::decode(128),
    Sample::prefill(64),
    Sample::prefill(128),
    Sample { is_replayed: true, ..Sample::decode(64) },
];

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (how, step) =
            (if self.is_replayed { "replayed " } else { "" }, if self.tokens == 1 { "decode" } else { "prefill" });
        write!(f, "attention ({how}{step}, head size {})", self.head_dim)
    }
}

struct Inputs {
    /// Each token's queries, key and value.
    packed: Vec<f32>,
    /// From position 0.
    past_keys: Vec<f32>,
    past_values: Vec<f32>,
    cosines: Vec<f32>,
    sines: Vec<f32>,
    gain: Vec<f32>,
    sinks: Vec<f32>,
}

impl Sample {
    const fn decode(head_dim: usize) -> Self {
        Self { head_dim, tokens: 1, window: LENGTH + 10, is_replayed: false }
    }

    const fn prefill(head_dim: usize) -> Self {
        Self { head_dim, tokens: 40, window: 100, is_replayed: false }
    }

    fn past(&self) -> usize {
        LENGTH - self.tokens
    }

    fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }

    pub fn check(&self, bench: &mut Bench) -> Result<()> {
        let size = self.head_dim;
        let angles = bench.random(LENGTH * size / 2);
        let table = |wave: fn(f32) -> f32| angles.iter().map(|&angle| (wave(angle) * 64.0).round() / 64.0).collect();
        let inputs = Inputs {
            packed: bench.random(self.tokens * (HEADS + 2) * size),
            past_keys: bench.random(self.past() * size),
            past_values: bench.random(self.past() * size),
            cosines: table(f32::cos),
            sines: table(f32::sin),
            gain: bench.random(size),
            sinks: bench.random(HEADS),
        };
        let attention = self.upload(bench, &inputs)?;
        let abi::Attention { output, present_key, present_value, .. } = attention;
        (if self.is_replayed { Bench::replay } else { Bench::launch })(bench, &Kernel::Attention(attention))?;

        let (mut keys, mut values) = (inputs.past_keys.clone(), inputs.past_values.clone());
        let mut expected = Vec::new();
        for (position, token) in (self.past()..).zip(inputs.packed.chunks((HEADS + 2) * size)) {
            let heads = Vec::from_iter(token.chunks(size));
            keys.extend(inputs.prepare(heads[HEADS], position));
            values.extend(heads[HEADS + 1]);
            for (query, &sink) in heads.iter().zip(&inputs.sinks) {
                expected.extend(self.attend(&inputs.prepare(query, position), &keys, &values, sink));
            }
        }
        bench.expect("keys", present_key, self.in_window(&keys), size)?;
        bench.expect("values", present_value, self.in_window(&values), size)?;
        bench.expect("output", output, &expected, size)
    }

    fn in_window<'a>(&self, rows: &'a [f32]) -> &'a [f32] {
        &rows[rows.len().saturating_sub(self.window * self.head_dim)..]
    }

    fn attend(&self, query: &[f32], keys: &[f32], values: &[f32], sink: f32) -> Vec<f32> {
        let (mut sums, mut total) = (vec![0.0; self.head_dim], sink.exp());
        for (key, value) in self.in_window(keys).chunks(self.head_dim).zip(self.in_window(values).chunks(self.head_dim))
        {
            let score = query.iter().zip(key).map(|(query, key)| query * key).sum::<f32>() * self.scale();
            let weight = (SOFTCAP * (score / SOFTCAP).tanh()).exp();
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            total += weight;
        }
        sums.iter().map(|sum| sum / total).collect()
    }

    fn upload(&self, bench: &mut Bench, inputs: &Inputs) -> Result<abi::Attention> {
        let (size, is_decode) = (self.head_dim, self.tokens == 1);
        let (tile_rows, splits) = if is_decode { (16, 2) } else { (64, 1) };
        let mut cache = |rows: &[f32]| {
            let mut cache = self.in_window(rows).to_vec();
            cache.resize(self.window * size, f32::NAN);
            bench.upload(&cache)
        };
        let (past_key, past_value) = (cache(&inputs.past_keys)?, cache(&inputs.past_values)?);
        let (query, gain) = (bench.upload(&inputs.packed)?, bench.upload(&inputs.gain)?);
        let (head_bytes, stride) = (size * bench.float.bytes(), ((HEADS + 2) * size) as i64);
        let partials = vec![0xff; HEADS * splits * (size + abi::PARTIAL_EXTRA) * size_of::<f32>()];
        Ok(abi::Attention {
            query,
            key: query.at(HEADS * head_bytes),
            value: query.at((HEADS + 1) * head_bytes),
            past_key,
            past_value,
            present_key: if is_decode { past_key } else { bench.room(self.window * size)? },
            present_value: if is_decode { past_value } else { bench.room(self.window * size)? },
            last_positions: bench.upload_bytes(&(LENGTH as i32 - 1).to_le_bytes())?,
            cosines: bench.upload(&inputs.cosines)?,
            sines: bench.upload(&inputs.sines)?,
            query_gain: gain,
            key_gain: gain,
            sinks: bench.upload(&inputs.sinks)?,
            output: bench.room(self.tokens * HEADS * size)?,
            staged: if is_decode { Pointer::NULL } else { bench.room(2 * (self.window + self.tokens) * size)? },
            partials: if is_decode { bench.upload_bytes(&partials)? } else { Pointer::NULL },
            query_stride: stride,
            key_stride: stride,
            graph_type: type_code(bench.float),
            batch: 1,
            tokens: self.tokens as i32,
            heads: HEADS as i32,
            kv_heads: 1,
            head_dim: size as i32,
            past_capacity: self.window as i32,
            capacity: self.window as i32,
            window: self.window as i32,
            window_cache: (!is_decode).into(),
            rotary_size: size as i32,
            interleaved: 0,
            smooth: 0,
            tile_rows,
            splits: splits as i32,
            scale: self.scale(),
            softcap: SOFTCAP,
            query_epsilon: EPSILON,
            key_epsilon: EPSILON,
            reserved: 0,
        })
    }
}

impl Inputs {
    /// Normalized and rotated.
    fn prepare(&self, head: &[f32], position: usize) -> Vec<f32> {
        let (mut head, half) = (normalize(head, &self.gain, EPSILON), head.len() / 2);
        for index in 0..half {
            let (cosine, sine) = (self.cosines[position * half + index], self.sines[position * half + index]);
            let (first, second) = (head[index], head[half + index]);
            (head[index], head[half + index]) = (first * cosine - second * sine, second * cosine + first * sine);
        }
        head
    }
}
