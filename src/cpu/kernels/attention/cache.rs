//! Brings the caches of a launch that is not paged up to date.

use std::ptr;

use super::MAX_HEAD_DIM;
use super::context::Layout;
use super::heads::{Heads, Place};
use super::sequence::Sequence;
use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::convert::narrow;
use crate::cpu::isa::Lanes;
use crate::cpu::memory::bytes_mut;
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::quant::zeroed;

/// Keys and values, each `[batch][kv_heads][capacity][head_dim]`. Where they are one array, it holds the keys.
pub struct Cache {
    arrays: [Pointer; 2],
    capacity: usize,
    /// For each sequence, the position of its first row.
    first_positions: Vec<usize>,
    _memory: Vec<u8>,
}

impl Cache {
    /// One of the launch's, for sequences of these `lengths`.
    fn given(a: &abi::Attention, arrays: [Pointer; 2], capacity: i32, lengths: impl Iterator<Item = usize>) -> Self {
        let capacity = capacity as usize;
        // A window cache slides by as much as it can at a time.
        let first_position = |length: usize| match a.window_cache {
            0 => 0,
            _ => length.saturating_sub(capacity).next_multiple_of(capacity - a.window as usize + 1),
        };
        Self { arrays, capacity, first_positions: lengths.map(first_position).collect(), _memory: Vec::new() }
    }

    /// For each sequence.
    pub fn layouts(&self, a: &abi::Attention) -> Vec<Layout> {
        let layout = |(batch, &first_row)| Layout {
            arrays: self.arrays,
            pages: vec![self.offset(a, batch, 0, first_row)],
            first_row,
            // No cache is that long.
            page_bits: i32::BITS,
            head_stride: self.capacity * row_bytes(a),
            row_stride: row_bytes(a),
            row_bytes: row_bytes(a),
        };
        self.first_positions.iter().enumerate().map(layout).collect()
    }

    /// The number of distinct arrays.
    #[inline(always)]
    fn parts(&self) -> usize {
        1 + usize::from(self.arrays[0] != self.arrays[1])
    }

    #[inline(always)]
    fn offset(&self, a: &abi::Attention, batch: usize, kv_head: usize, position: usize) -> usize {
        ((batch * a.kv_heads as usize + kv_head) * self.capacity + position - self.first_positions[batch])
            * row_bytes(a)
    }
}

#[inline(always)]
pub fn row_bytes(a: &abi::Attention) -> usize {
    a.head_dim as usize * float_of_code(a.type_).bytes()
}

/// Writes the present caches, and gives ones that hold every position that a query sees.
pub unsafe fn update(
    a: &abi::Attention,
    heads: &Heads,
    sequences: &[Sequence],
    threads: &dyn Threads,
    variant: &Variant,
) -> Result<Cache> {
    let past_lengths = sequences.iter().map(|sequence| sequence.length - sequence.fresh);
    let past = Cache::given(a, [a.past_key, a.past_value], a.past_capacity, past_lengths);
    let lengths = sequences.iter().map(|sequence| sequence.length);
    let present = Cache::given(a, [a.present_key, a.present_value], a.capacity, lengths);
    let fill = |to: &Cache| {
        let copied_rows = if to.arrays == past.arrays { a.tokens as usize } else { to.capacity };
        let units = sequences.len() * a.kv_heads as usize;
        let grid = Grid::of_units(units, units * copied_rows * 2 * a.head_dim as usize * ELEMENT_COST);
        schedule::run(
            threads,
            grid,
            || Ok(()),
            |(), _, units| {
                with_lanes!(variant, v => for unit in units {
                    let (batch, kv_head) = (unit / a.kv_heads as usize, unit % a.kv_heads as usize);
                    // SAFETY: the caller's promise, and each head is one thread's.
                    unsafe { fill_head(v, a, heads, (batch, &sequences[batch], kv_head), &past, to) };
                });
            },
        )
    };
    if sequences.iter().zip(&present.first_positions).all(|(sequence, &first)| first <= sequence.first_seen()) {
        return fill(&present).map(|()| present);
    }
    // The step reads rows that it evicts.
    let capacity = (a.window + a.tokens) as usize;
    let array_bytes = (sequences.len() * a.kv_heads as usize * capacity).saturating_mul(row_bytes(a));
    let mut memory = zeroed::<u8>(array_bytes.saturating_mul(present.parts()))?;
    let start = Pointer::of(&raw mut memory[..]);
    let first_positions = sequences.iter().map(|sequence| sequence.first_seen()).collect();
    let values = start.at(array_bytes * (present.parts() - 1));
    let staged = Cache { arrays: [start, values], capacity, first_positions, _memory: memory };
    fill(&staged)?;
    fill(&present)?;
    Ok(staged)
}

#[inline(always)]
unsafe fn fill_head<V: Lanes>(
    v: V,
    a: &abi::Attention,
    heads: &Heads,
    (batch, sequence, kv_head): (usize, &Sequence, usize),
    past: &Cache,
    to: &Cache,
) {
    let (first, past_length) = (to.first_positions[batch], sequence.length - sequence.fresh);
    let row = |array: Pointer, position: usize| array.at(to.offset(a, batch, kv_head, position));
    // SAFETY: the caller's promise. A cache never starts before the past does, nor after the sequence's end.
    unsafe {
        for (from, array) in past.arrays.into_iter().zip(to.arrays).take(to.parts()) {
            let kept_bytes = past_length.saturating_sub(first) * row_bytes(a);
            let source = from.at(past.offset(a, batch, kv_head, first));
            if kept_bytes > 0 && source != row(array, first) {
                let destination = ptr::with_exposed_provenance_mut(row(array, first).0);
                ptr::copy(ptr::with_exposed_provenance::<u8>(source.0), destination, kept_bytes);
            }
            if from != array {
                bytes_mut(row(array, sequence.length), (first + to.capacity - sequence.length) * row_bytes(a)).fill(0);
            }
        }
        let mut head = [0.0; MAX_HEAD_DIM];
        for position in first.max(past_length)..sequence.length {
            let place = [sequence.first_token + position - past_length, kv_head];
            write_rows(v, a, heads, place, position, to.arrays.map(|array| row(array, position)), &mut head);
        }
    }
}

/// Writes a new token's key, and its value unless the two `rows` are one.
#[inline(always)]
pub unsafe fn write_rows<V: Lanes>(
    v: V,
    a: &abi::Attention,
    heads: &Heads,
    place: Place,
    position: usize,
    rows: [Pointer; 2],
    head: &mut [f32; MAX_HEAD_DIM],
) {
    let head = &mut head[..a.head_dim as usize];
    // SAFETY: the caller's promise.
    unsafe {
        heads.key(v, place, position, head);
        narrow(v, float_of_code(a.type_), head, bytes_mut(rows[0], row_bytes(a)));
        if rows[0] != rows[1] {
            heads.value(v, place, head);
            narrow(v, float_of_code(a.type_), head, bytes_mut(rows[1], row_bytes(a)));
        }
    }
}
