//! The recurrence by chunks of tokens, on a key-major copy of the state. A lane is one of a head's values.
//!
//! One product gives what the state before the chunk answers to each query and key. The tokens then correct those
//! answers for each other, and a second product adds them all to the state.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};

use super::Array;
use super::head::{Head, Key};
use super::sequence::Sequence;
use crate::backend::{Threads, abi};
use crate::cpu::isa::{LANES, Lanes, Line};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::quant::zeroed;

const TOKENS: usize = LANES / 2;
/// A tile's rows, and the most vectors in each.
const SIDE: usize = 4;
/// A smaller decay counts as zero, since denormal numbers are slow.
const FAINTEST: f32 = 1e-20;

type Tile<V> = [[<V as Lanes>::Floats; SIDE]; SIDE];

/// What a chunk's tokens have in common for all values.
#[derive(Zeroable)]
struct Chunk {
    count: usize,
    /// `count` queries, then as many keys.
    probes: [Key; 2 * TOKENS],
    /// Each key's products with the probes. Those with its own token and later ones are decayed from it to them.
    overlaps: [[f32; LANES]; TOKENS],
    rates: [f32; TOKENS],
    /// The decays from the chunk's start through each token, and from after each to the chunk's end.
    before: [f32; TOKENS],
    after: [f32; TOKENS],
}

/// A unit of work is a head.
pub unsafe fn run(r: &abi::Recurrence, sequences: &[Sequence], threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (heads, value_size) = (sequences.len() * r.heads as usize, r.value_size as usize);
    let rows = (r.key_size as usize).next_multiple_of(SIDE);
    let passes = sequences.iter().map(|sequence| 3 * sequence.tokens + ELEMENT_COST).sum();
    let cost = (r.heads as usize * rows * value_size).saturating_mul(passes);
    let state = || zeroed::<Line>(rows * value_size.div_ceil(LANES).next_multiple_of(SIDE));
    schedule::run(threads, Grid::of_units(heads, cost), state, |state, _, units| {
        with_lanes!(variant, v => for index in units {
            // SAFETY: the caller's promise, and each unit is one thread's.
            unsafe { run_head(v, r, &Head::new(r, sequences, index), state) };
        });
    })
}

/// `state` holds panels, each with a tile's width of values for every key channel.
#[inline(always)]
unsafe fn run_head<V: Lanes>(v: V, r: &abi::Recurrence, head: &Head, state: &mut [Line]) {
    let (tokens, key_size, value_size) = (head.tokens, r.key_size as usize, r.value_size as usize);
    let (width, panel_lines) = (V::WIDE_TILE * LANES, V::WIDE_TILE * key_size.next_multiple_of(SIDE));
    let panels = (0..value_size).step_by(width).map(|first| first..value_size.min(first + width));
    // Where a key channel's values start in the launch's state, and the step between them.
    let line = |state: Array, channel: usize, value: usize| match r.key_major {
        0 => (state.skip(value * key_size + channel), key_size),
        _ => (state.skip(channel * value_size + value), 1),
    };
    let mut chunk = Chunk::zeroed();
    bytemuck::fill_zeroes(state);
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(past) = head.past {
            for (values, panel) in panels.clone().zip(state.chunks_mut(panel_lines)) {
                for (channel, row) in cast_slice_mut(panel).chunks_mut(width).take(key_size).enumerate() {
                    let (array, step) = line(past, channel, values.start);
                    array.read(v, step, &mut row[..values.len()]);
                }
            }
        }
        for start in (0..tokens).step_by(TOKENS) {
            chunk.read(v, r, head, start..tokens.min(start + TOKENS));
            for (values, panel) in panels.clone().zip(state.chunks_mut(panel_lines)) {
                chunk.advance(v, r, head, start, values, cast_slice_mut(panel));
            }
        }
        if let Some(present) = head.present {
            for (values, panel) in panels.zip(state.chunks(panel_lines)) {
                for (channel, row) in cast_slice(panel).chunks(width).take(key_size).enumerate() {
                    let (array, step) = line(present, channel, values.start);
                    array.write(v, step, &row[..values.len()]);
                }
            }
        }
    }
}

impl Chunk {
    #[inline(always)]
    unsafe fn read<V: Lanes>(&mut self, v: V, r: &abi::Recurrence, head: &Head, tokens: Range<usize>) {
        let (count, vectors) = (tokens.len(), (r.key_size as usize).div_ceil(LANES));
        let (queries, keys) = self.probes.split_at_mut(count);
        let mut decays = [1.0; TOKENS];
        self.count = count;
        for (own, token) in tokens.enumerate() {
            head.prefetch(token + TOKENS);
            // SAFETY: the caller's promise.
            unsafe {
                head.read_keys(v, token, [&mut queries[own], &mut keys[own]]);
                [decays[own], self.rates[own]] = head.gates(token);
            }
        }
        let decayed = |left: f32, decay: f32| if left * decay < FAINTEST { 0.0 } else { left * decay };
        let mut total = 1.0;
        for own in 0..count {
            let mut products = [v.splat(0.0); LANES];
            let key = &self.probes[count + own];
            for later in own..count {
                products[later] = key.products(v, &self.probes[later], vectors);
                if r.corrects != 0 && later > own {
                    products[count + later] = key.products(v, &self.probes[count + later], vectors);
                }
            }
            let (mut overlaps, mut left): ([f32; LANES], _) = (cast(v.sum_each(&products)), 1.0);
            for later in own + 1..count {
                left = decayed(left, decays[later]);
                overlaps[later] *= left;
                overlaps[count + later] *= left;
            }
            total = decayed(total, decays[own]);
            (self.overlaps[own], self.before[own], self.after[own]) = (overlaps, total, left);
        }
    }

    /// Takes one panel of the state through the chunk, and writes its `values` of the outputs.
    #[inline(always)]
    unsafe fn advance<V: Lanes>(
        &self,
        v: V,
        r: &abi::Recurrence,
        head: &Head,
        start: usize,
        values: Range<usize>,
        panel: &mut [V::Floats],
    ) {
        let (count, zero) = (self.count, v.splat(0.0));
        let mut answers = [[zero; SIDE]; 2 * TOKENS];
        let tiles = (if r.corrects != 0 { 2 * count } else { count }).div_ceil(SIDE);
        for (answers, probes) in answers.as_chunks_mut().0.iter_mut().zip(self.probes.as_chunks::<SIDE>().0).take(tiles)
        {
            let mut sums: Tile<V> = [[zero; SIDE]; SIDE];
            for (channel, row) in (0..probes[0].0.len()).zip(panel.chunks_exact(V::WIDE_TILE)) {
                add_outer(v, &mut sums, std::array::from_fn(|probe| probes[probe].0[channel]), row);
            }
            *answers = sums;
        }

        let mut changes = [[zero; SIDE]; TOKENS];
        for own in 0..count {
            let mut inputs = [zero; SIDE];
            // SAFETY: the caller's promise.
            unsafe {
                head.value(start + own).skip(values.start).read(v, 1, &mut cast_slice_mut(&mut inputs)[..values.len()])
            };
            let (mut outputs, mut recalled) = ([zero; SIDE], [zero; SIDE]);
            add_scaled(v, &mut outputs, self.before[own], &answers[own]);
            add_scaled(v, &mut outputs, head.skip, &inputs);
            if r.corrects != 0 {
                add_scaled(v, &mut recalled, self.before[own], &answers[count + own]);
                for (overlaps, change) in self.overlaps.iter().zip(&changes).take(own) {
                    add_scaled(v, &mut recalled, overlaps[count + own], change);
                }
            }
            for vector in 0..V::WIDE_TILE {
                changes[own][vector] = v.mul(v.splat(self.rates[own]), v.sub(inputs[vector], recalled[vector]));
            }
            for (overlaps, change) in self.overlaps.iter().zip(&changes).take(own + 1) {
                add_scaled(v, &mut outputs, overlaps[own], change);
            }
            // SAFETY: the caller's promise.
            unsafe { head.output(start + own).skip(values.start).write(v, 1, &cast_slice(&outputs)[..values.len()]) };
        }

        for (change, &after) in changes.iter_mut().zip(&self.after).take(count) {
            for vector in &mut change[..V::WIDE_TILE] {
                *vector = v.mul(*vector, v.splat(after));
            }
        }
        let total = v.splat(self.before[count - 1]);
        for (tile, rows) in panel.chunks_exact_mut(SIDE * V::WIDE_TILE).enumerate() {
            let mut sums: Tile<V> = [[zero; SIDE]; SIDE];
            for index in 0..SIDE * V::WIDE_TILE {
                sums[index / V::WIDE_TILE][index % V::WIDE_TILE] = v.mul(rows[index], total);
            }
            for (key, change) in self.probes[count..2 * count].iter().zip(&changes) {
                add_outer(v, &mut sums, key.0.as_chunks().0[tile], change);
            }
            for index in 0..SIDE * V::WIDE_TILE {
                rows[index] = sums[index / V::WIDE_TILE][index % V::WIDE_TILE];
            }
        }
    }
}

#[inline(always)]
fn add_scaled<V: Lanes>(v: V, sums: &mut [V::Floats; SIDE], factor: f32, terms: &[V::Floats]) {
    for vector in 0..V::WIDE_TILE {
        sums[vector] = v.mul_add(v.splat(factor), terms[vector], sums[vector]);
    }
}

#[inline(always)]
fn add_outer<V: Lanes>(v: V, sums: &mut Tile<V>, factors: [f32; SIDE], terms: &[V::Floats]) {
    for row in 0..SIDE {
        add_scaled(v, &mut sums[row], factors[row], terms);
    }
}
