//! A prefill's products in int16, at `accuracy_level=4`. One instruction then does twice the multiply-adds.
//!
//! Each query, key and value has a scale of its own, and so have each row's weights within a tile. Codes are as large as
//! lets their sums fit 32 bits: about 12 bits and a sign, for heads of up to 128.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::context::{Context, KEYS, Layout, VALUES};
use super::many_rows::{Products, Rows, STRIP, TILE, VECTORS, attend_with, multiply};
use super::softmax::{Partials, ROUGH};
use super::{BLOCK_ROWS, MAX_HEAD_DIM, Piece};
use crate::backend::{Threads, abi, float_of_code};
use crate::cpu::convert::widen;
use crate::cpu::disjoint::Bands;
use crate::cpu::isa::{Floats, Int16Products, LANES, Lanes, Level, Line, Vectors, Words, prefetch, with_constant};
use crate::cpu::schedule::{ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::quant::cpu::LINE;
use crate::quant::zeroed;

/// Adding this leaves the nearest integer in the low bits.
const ROUND: f32 = (3 << 22) as f32;

/// The keys and values that one sequence's queries see.
pub struct Quantized {
    /// For each key head, the arrays of a [`Codes`].
    words: Vec<i32>,
    head_dim: usize,
    /// A whole number of strips. Those past the sequence's end are zero.
    positions: usize,
}

/// One head's, from some even position on. A word is a pair of codes.
pub struct Codes<'a> {
    /// `[position][head_dim / 2]`.
    keys: &'a [i32],
    /// `[position / 2][head_dim]`.
    values: &'a [i32],
    /// For each position, its key's and its value's.
    scales: &'a [[f32; 2]],
}

pub type Attend = fn(&Piece, &Codes, &mut [Line], &mut Partials);

/// The largest code for sums of `terms` products.
const fn limit(terms: usize) -> f32 {
    (i32::MAX as usize / terms).isqrt() as f32 - 1.0
}

/// The scale of codes up to `limit`, and its inverse. The scale is NaN if `largest` is not finite.
#[inline(always)]
fn scale_of(largest: f32, limit: f32) -> (f32, f32) {
    let inverse = limit / largest;
    (if largest.is_finite() { largest / limit } else { f32::NAN }, if inverse.is_finite() { inverse } else { 0.0 })
}

/// Fills `codes`, and gives their scale.
#[inline(always)]
fn quantize(values: &[f32], limit: f32, codes: &mut [i16]) -> f32 {
    // As integers, magnitudes keep their order and NaN is the largest.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let (scale, inverse) = scale_of(largest, limit);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + ROUND).to_bits() as i16;
    }
    scale
}

impl Quantized {
    pub unsafe fn new(
        a: &abi::Attention,
        layout: &Layout,
        seen: Range<usize>,
        threads: &dyn Threads,
        variant: &Variant,
    ) -> Result<Self> {
        let (head_dim, heads) = (a.head_dim as usize, a.kv_heads as usize);
        let positions = seen.len().max(1).next_multiple_of(STRIP);
        let head_words = positions * (head_dim + 2);
        let mut words = zeroed(heads.saturating_mul(head_words))?;
        let starts = Vec::from_iter(0..=heads);
        let grid = Grid { jobs: heads, ..Grid::of_units(1, 2 * words.len() * ELEMENT_COST) };
        let bands = Bands { data: &mut words, stride: head_words, starts: &starts, unit_columns: head_words };
        bands.fill(
            threads,
            grid,
            || Ok(()),
            |(), head, _, mut window| {
                // SAFETY: the caller's promise.
                let context = unsafe { layout.context(head, seen.clone()) };
                with_lanes!(variant, v => write_head(v, a, context, positions, window.row(0)));
            },
        )?;
        Ok(Self { words, head_dim, positions })
    }

    /// `first` starts a strip.
    pub fn codes(&self, head: usize, first: usize) -> Codes<'_> {
        let (array_words, head_words) = (self.positions * self.head_dim / 2, self.positions * (self.head_dim + 2));
        let (keys, rest) = self.words[head * head_words..][..head_words].split_at(array_words);
        let (values, scales) = rest.split_at(array_words);
        let skipped = first * self.head_dim / 2;
        Codes { keys: &keys[skipped..], values: &values[skipped..], scales: &cast_slice(scales)[first..] }
    }
}

/// `out` starts as zeros.
#[inline(always)]
fn write_head<V: Lanes>(v: V, a: &abi::Attention, context: Context, positions: usize, out: &mut [i32]) {
    let (float, head_dim) = (float_of_code(a.type_), a.head_dim as usize);
    let (key_pairs, rest) = out.split_at_mut(positions * head_dim / 2);
    let (value_pairs, scales) = rest.split_at_mut(positions * head_dim / 2);
    let scales: &mut [[f32; 2]] = cast_slice_mut(scales);
    let (key_limit, value_limit) = (limit(head_dim), limit(TILE));
    let (mut row, mut codes) = ([0.0; MAX_HEAD_DIM], [0; MAX_HEAD_DIM]);
    let rows = |part| context.spans(part, 0..context.count).flat_map(|span| span.chunks(head_dim * float.bytes()));
    for (index, (key, value)) in rows(KEYS).zip(rows(VALUES)).enumerate() {
        widen(v, float, key, &mut row);
        scales[index][0] = quantize(&row[..head_dim], key_limit, &mut cast_slice_mut(key_pairs)[index * head_dim..]);
        widen(v, float, value, &mut row);
        scales[index][1] = quantize(&row[..head_dim], value_limit, &mut codes);
        for (pair, &code) in value_pairs[index / 2 * head_dim..][..head_dim].iter_mut().zip(&codes) {
            *pair |= i32::from(code.cast_unsigned()) << (index % 2 * 16);
        }
    }
}

pub fn attend<S: Int16Products>(isa: S, piece: &Piece, codes: &Codes, scratch: &mut [Line], partials: &mut Partials) {
    with_constant!(USED = piece.visible.len().div_ceil(LANES), VECTORS => isa.enter(#[inline(always)] || {
        let head_dim = piece.head_dim;
        let (queries, scratch) = scratch.split_at_mut(head_dim / 2 * VECTORS);
        let queries: &mut [[i32; BLOCK_ROWS]] = cast_slice_mut(queries);
        let (mut query_scales, mut pairs) = ([0.0; BLOCK_ROWS], [0; MAX_HEAD_DIM / 2]);
        for (row, query) in piece.queries.chunks(head_dim).enumerate() {
            query_scales[row] = quantize(query, limit(head_dim), cast_slice_mut(&mut pairs));
            for (by_rows, &pair) in queries.iter_mut().zip(&pairs) {
                by_rows[row] = pair;
            }
        }
        let products = Int16 { isa, head_dim, queries: cast_slice(queries), query_scales: cast(query_scales), codes };
        attend_with::<S::Vectors, _, USED>(isa.vectors(), piece, products, scratch, partials);
    }));
}

struct Int16<'a, S: Int16Products> {
    isa: S,
    head_dim: usize,
    /// By pair of elements.
    queries: &'a [[Words<S>; VECTORS]],
    query_scales: [Floats<S>; VECTORS],
    codes: &'a Codes<'a>,
}

impl<S: Int16Products> Products<S::Vectors> for Int16<'_, S> {
    const SERIES: &'static [f32] = ROUGH;

    #[inline(always)]
    fn scores<const USED: usize>(&mut self, keys: Range<usize>, scores: &mut [Rows<S::Vectors>]) {
        let (isa, v, head_dim) = (self.isa, self.isa.vectors(), self.head_dim);
        for first in keys.clone().step_by(STRIP) {
            prefetch_strip(cast_slice(self.codes.values), first, head_dim * size_of::<i16>());
            prefetch_strip(cast_slice(self.codes.keys), first + TILE, head_dim * size_of::<i16>());
            let scales = &self.codes.scales[first..][..STRIP];
            let scores = &mut scores[first - keys.start..][..STRIP];
            multiply::<S::Vectors, _, _, USED>(
                (self.queries, &self.codes.keys[first * head_dim / 2..], [1, head_dim / 2]),
                #[inline(always)]
                |query, key, sum| isa.accumulate_int16(sum, query, v.splat_word(key)),
                #[inline(always)]
                |index, at, sum| {
                    scores[index][at] =
                        v.mul(v.mul(v.to_floats(sum), self.query_scales[at]), v.splat(scales[index][0]));
                },
            );
        }
    }

    #[inline(always)]
    fn add_values<const USED: usize>(
        &mut self,
        keys: Range<usize>,
        weights: &mut [Rows<S::Vectors>],
        corrections: &Rows<S::Vectors>,
        sums: &mut [Rows<S::Vectors>],
    ) {
        let (isa, v, head_dim) = (self.isa, self.isa.vectors(), self.head_dim);
        let padded = keys.len().next_multiple_of(2);
        weights[keys.len()..padded].fill([v.splat(0.0); VECTORS]);
        let factors = quantize_weights::<_, USED>(v, &mut weights[..padded], &self.codes.scales[keys.clone()]);
        let pairs: &[[Words<S>; VECTORS]] = cast_slice(&weights[..padded / 2]);
        for (strip, sums) in sums.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
            multiply::<S::Vectors, _, _, USED>(
                (pairs, &self.codes.values[keys.start / 2 * head_dim + strip * STRIP..], [head_dim, 1]),
                #[inline(always)]
                |weight, value, sum| isa.accumulate_int16(sum, weight, v.splat_word(value)),
                #[inline(always)]
                |index, at, sum| {
                    sums[index][at] = v.mul_add(v.to_floats(sum), factors[at], v.mul(sums[index][at], corrections[at]));
                },
            );
        }
    }
}

/// The rows of `array` from `first` on, which need not exist.
#[inline(always)]
fn prefetch_strip(array: &[u8], first: usize, row_bytes: usize) {
    for line in (0..STRIP * row_bytes).step_by(LINE) {
        prefetch(array.as_ptr().wrapping_add(first * row_bytes + line), Level::Second);
    }
}

/// Multiplies the weights by their values' scales, and replaces the first half of them with pairs of codes. Gives each
/// row's scale.
#[inline(always)]
fn quantize_weights<V: Vectors, const USED: usize>(v: V, weights: &mut [Rows<V>], scales: &[[f32; 2]]) -> Rows<V> {
    let mut largest = [v.splat_word(0); VECTORS];
    for (weights, &[_, scale]) in weights.iter_mut().zip(scales) {
        for at in 0..USED {
            weights[at] = v.mul(weights[at], v.splat(scale));
            largest[at] = v.max(largest[at], cast(weights[at]));
        }
    }
    let (mut factors, mut inverses) = ([0.0; BLOCK_ROWS], [0.0; BLOCK_ROWS]);
    for (row, largest) in cast::<_, [f32; BLOCK_ROWS]>(largest).into_iter().enumerate() {
        (factors[row], inverses[row]) = scale_of(largest, const { limit(TILE) });
    }
    let inverses: Rows<V> = cast(inverses);
    for pair in 0..weights.len() / 2 {
        for at in 0..USED {
            let low = cast(v.mul_add(weights[2 * pair][at], inverses[at], v.splat(ROUND)));
            let high = cast(v.mul_add(weights[2 * pair + 1][at], inverses[at], v.splat(ROUND)));
            weights[pair][at] = cast(v.join_halves(low, v.shift_left(high, 16)));
        }
    }
    cast(factors)
}
