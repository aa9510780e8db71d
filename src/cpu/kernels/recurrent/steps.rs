//! The recurrence for a few tokens, on a value-major state where it lies. Memory gives and takes each row once.

use bytemuck::{Zeroable, cast};

use super::head::{Head, Key, MAX_KEY_SIZE};
use super::sequence::Sequence;
use crate::backend::{Pointer, Threads, abi};
use crate::cpu::isa::{LANES, Lanes};
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;

/// For more, it pays to transpose the state.
const MAX_TOKENS: usize = 12;

type Unaligned = [u8; 4 * LANES];

pub fn suits(r: &abi::Recurrence, sequence: &Sequence) -> bool {
    let has_whole_vectors = [r.key_size, r.value_size].iter().all(|&size| (size as usize).is_multiple_of(LANES));
    let has_states =
        r.past != Pointer::NULL && r.present != Pointer::NULL && sequence.source.and(sequence.target).is_some();
    r.key_major == 0 && has_states && has_whole_vectors && (1..=MAX_TOKENS).contains(&sequence.tokens)
}

/// A unit of work is a head.
pub unsafe fn run(r: &abi::Recurrence, sequences: &[Sequence], threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (heads, tokens) = (r.heads as usize, sequences.iter().map(|sequence| sequence.tokens).sum::<usize>());
    let cost = heads * tokens * r.key_size as usize * r.value_size as usize * ELEMENT_COST;
    schedule::run(
        threads,
        Grid::of_units(sequences.len() * heads, cost),
        || Ok(()),
        |(), _, units| {
            with_lanes!(variant, v => for index in units {
                // SAFETY: the caller's promise, and each unit is one thread's.
                unsafe { run_head(v, r, &Head::new(r, sequences, index)) };
            });
        },
    )
}

#[inline(always)]
unsafe fn run_head<V: Lanes>(v: V, r: &abi::Recurrence, head: &Head) {
    for token in 0..head.tokens {
        // SAFETY: the caller's promise.
        unsafe {
            // With the usual size as a constant, the query and the key stay in registers.
            match r.key_size as usize {
                MAX_KEY_SIZE => step(v, r, head, token, MAX_KEY_SIZE / LANES),
                size => step(v, r, head, token, size / LANES),
            }
        }
    }
}

#[inline(always)]
unsafe fn step<V: Lanes>(v: V, r: &abi::Recurrence, head: &Head, token: usize, vectors: usize) {
    let [mut query, mut key] = [Key::zeroed(); 2];
    let size = size_of::<Unaligned>();
    let states = [if token == 0 { head.past } else { head.present }, head.present];
    let [past, present] = states.map(|state| state.expect("both states are there").address);
    // SAFETY: the caller's promise. No slice of the past lives while the present is written.
    unsafe {
        head.read_keys(v, token, [&mut query, &mut key]);
        let [decay, rate] = head.gates(token);
        let overlap = v.splat(v.total(key.products(v, &query, vectors)));
        let (queries, keys) = (query.vectors::<V>(vectors), key.vectors::<V>(vectors));
        let load = |offset: usize| cast::<Unaligned, V::Floats>(bytes(past.at(offset), size).as_chunks().0[0]);
        for first in (0..r.value_size as usize).step_by(LANES) {
            let offset = |row: usize, vector: usize| ((first + row) * vectors + vector) * size;
            let (mut by_key, mut by_query) = ([v.splat(0.0); LANES], [v.splat(0.0); LANES]);
            for row in 0..LANES {
                for vector in 0..vectors {
                    let old = load(offset(row, vector));
                    by_key[row] = v.mul_add(old, keys[vector], by_key[row]);
                    by_query[row] = v.mul_add(old, queries[vector], by_query[row]);
                }
            }
            let mut values = [0.0; LANES];
            head.value(token).skip(first).read(v, 1, &mut values);
            let (values, decay) = (cast(values), v.splat(decay));
            let recalled = if r.corrects != 0 { v.mul(decay, v.sum_each(&by_key)) } else { v.splat(0.0) };
            let changes = v.mul(v.splat(rate), v.sub(values, recalled));
            let outputs = v.mul_add(decay, v.sum_each(&by_query), v.mul(changes, overlap));
            let outputs: [f32; LANES] = cast(v.mul_add(v.splat(head.skip), values, outputs));
            head.output(token).skip(first).write(v, 1, &outputs);
            for (row, change) in cast::<_, [f32; LANES]>(changes).into_iter().enumerate() {
                for (vector, &key) in keys.iter().enumerate() {
                    let new = v.mul_add(v.splat(change), key, v.mul(decay, load(offset(row, vector))));
                    bytes_mut(present.at(offset(row, vector)), size).copy_from_slice(&cast::<_, Unaligned>(new));
                }
            }
        }
    }
}
