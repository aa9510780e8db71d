//! Attention for fewer rows than a vector has lanes, as in a decode step. A vector is part of one head, and keys and
//! values go from the cache straight into registers.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::Piece;
use super::context::{KEYS, VALUES};
use super::softmax::{PRECISE, Partials, cap, exp2};
use crate::backend::Pointer;
use crate::cpu::convert::load;
use crate::cpu::isa::{LANES, Lanes, Level, Line, prefetch, with_constant};
use crate::cpu::memory::bytes;
use crate::float::Float;
use crate::quant::cpu::LINE;

/// The keys that all rows go over before the next ones.
const TILE: usize = 64;
const MAX_ROWS: usize = 4;
/// Of scratch: each row's product with each key, before its lanes are added up.
pub const LINES: usize = MAX_ROWS * TILE;

/// Some rows over a tile.
struct Tile<'a> {
    head_dim: usize,
    /// Of the keys and of the values.
    arrays: [Pointer; 2],
    /// In both, those of the tile's rows, and those of the next tile's.
    offsets: &'a [usize],
    next_offsets: &'a [usize; TILE],
    /// A bit for each key whose counterpart in the next tile these rows prefetch. All rows take a share, so that the
    /// memory is never idle.
    prefetches: u64,
}

pub fn attend<V: Lanes>(v: V, piece: &Piece, scratch: &mut [Line], partials: &mut Partials) {
    let attend = match (piece.float, piece.head_dim.is_multiple_of(4 * LANES) && V::WIDE_TILE == 4) {
        (Float::F32, true) => attend_as::<V, 0, 4>,
        (Float::F16, true) => attend_as::<V, 1, 4>,
        (Float::Bf16, true) => attend_as::<V, 2, 4>,
        (Float::F32, false) => attend_as::<V, 0, 1>,
        (Float::F16, false) => attend_as::<V, 1, 1>,
        (Float::Bf16, false) => attend_as::<V, 2, 1>,
    };
    attend(v, piece, cast_slice_mut(scratch), partials);
}

/// The cache's types, by a const parameter.
const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::Bf16];

/// Takes `VECTORS` of a head at a time.
fn attend_as<V: Lanes, const FLOAT: usize, const VECTORS: usize>(
    v: V,
    piece: &Piece,
    products: &mut [V::Floats],
    partials: &mut Partials,
) {
    let head_dim = piece.head_dim;
    let every_nth = (0..TILE).step_by(piece.visible.len().div_ceil(MAX_ROWS)).map(|key| 1 << key).sum::<u64>();
    let (context, mut both_offsets) = (&piece.context, [[0; TILE]; 2]);
    v.enter(
        #[inline(always)]
        || context.offsets(0, &mut both_offsets[0]),
    );
    for index in 0..context.count.div_ceil(TILE) {
        v.enter(
            #[inline(always)]
            || context.offsets((index + 1) * TILE, &mut both_offsets[1 - index % 2]),
        );
        let count = TILE.min(context.count - index * TILE);
        let (offsets, next_offsets) = (&both_offsets[index % 2][..count], &both_offsets[1 - index % 2]);
        for first in (0..piece.visible.len()).step_by(MAX_ROWS) {
            let prefetches = every_nth << (first / MAX_ROWS);
            let tile = Tile { head_dim, arrays: context.arrays, offsets, next_offsets, prefetches };
            with_constant!(ROWS = MAX_ROWS.min(piece.visible.len() - first), MAX_ROWS => v.enter(#[inline(always)] || {
                multiply_keys::<V, FLOAT, VECTORS, ROWS>(v, &tile, &piece.queries[first * head_dim..], products);
                let mut weights = [[0.0; TILE]; ROWS];
                let mut corrections = [0.0; ROWS];
                for row in 0..ROWS {
                    let products = products[row * TILE..][..TILE].as_chunks().0;
                    for (scores, products) in weights[row].as_chunks_mut::<LANES>().0.iter_mut().zip(products) {
                        *scores = cast(v.sum_each(products));
                    }
                    corrections[row] = weigh(v, piece, first + row, (index * TILE, count), &mut weights[row], partials);
                }
                add_values::<V, FLOAT, VECTORS, ROWS>(v, &tile, &weights, corrections, &mut partials.sums[first * head_dim..]);
            }));
        }
    }
}

impl Tile<'_> {
    /// The vectors from `first` on of one of the tile's keys or values. It prefetches the same of the next tile.
    #[inline(always)]
    fn load<V: Lanes, const FLOAT: usize, const VECTORS: usize>(
        &self,
        v: V,
        (part, index): (usize, usize),
        first: usize,
    ) -> [V::Floats; VECTORS] {
        let vector_bytes = LANES * FLOATS[FLOAT].bytes();
        let array = self.arrays[part].at(first * vector_bytes);
        // SAFETY: the offsets are those of the context's rows, and the callers stay within a head.
        let stored = unsafe { bytes(array.at(self.offsets[index]), VECTORS * vector_bytes) };
        if self.prefetches >> index & 1 != 0 {
            for line in (0..stored.len()).step_by(LINE) {
                prefetch(array.at(self.next_offsets[index] + line).0 as *const u8, Level::Second);
            }
        }
        let mut vectors = [v.splat(0.0); VECTORS];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = load(v, FLOATS[FLOAT], stored, index);
        }
        vectors
    }
}

#[inline(always)]
fn multiply_keys<V: Lanes, const FLOAT: usize, const VECTORS: usize, const ROWS: usize>(
    v: V,
    tile: &Tile,
    queries: &[f32],
    products: &mut [V::Floats],
) {
    let products = &mut products[..ROWS * TILE];
    for first in (0..tile.head_dim / LANES).step_by(VECTORS) {
        let mut parts = [[v.splat(0.0); VECTORS]; ROWS];
        for (row, part) in parts.iter_mut().enumerate() {
            *part = bytemuck::pod_read_unaligned(cast_slice(
                &queries[row * tile.head_dim + first * LANES..][..VECTORS * LANES],
            ));
        }
        for index in 0..TILE.min(tile.offsets.len()) {
            let key = tile.load::<V, FLOAT, VECTORS>(v, (KEYS, index), first);
            for (row, part) in parts.iter().enumerate() {
                let mut product = if first == 0 { v.splat(0.0) } else { products[row * TILE + index] };
                for (&query, &key) in part.iter().zip(&key) {
                    product = v.mul_add(query, key, product);
                }
                products[row * TILE + index] = product;
            }
        }
    }
}

/// Turns a row's scores for `count` keys from `first_key` on into weights. Gives the factor for its earlier sums.
#[inline(always)]
fn weigh<V: Lanes>(
    v: V,
    piece: &Piece,
    row: usize,
    (first_key, count): (usize, usize),
    scores: &mut [f32; TILE],
    partials: &mut Partials,
) -> f32 {
    cap(scores, piece.softcap);
    let visible = &piece.visible[row];
    let [start, end] =
        [visible.start, visible.end].map(|key| (key - first_key as isize).clamp(0, count as isize) as usize);
    if start > 0 || end < TILE {
        scores[..start].fill(f32::NEG_INFINITY);
        scores[end..].fill(f32::NEG_INFINITY);
    }
    let scores = scores.as_chunks_mut::<LANES>().0;
    let mut largest = v.splat(partials.largest[row]);
    for &scores in &*scores {
        largest = v.larger(cast(scores), largest);
    }
    let largest = v.largest(largest);
    let correction = cast::<_, [f32; LANES]>(exp2(v, v.splat(partials.largest[row] - largest), PRECISE))[0];
    let mut total = v.splat(0.0);
    for scores in scores {
        let weights = exp2(v, v.sub(cast(*scores), v.splat(largest)), PRECISE);
        total = v.add(total, weights);
        *scores = cast(weights);
    }
    partials.largest[row] = largest;
    partials.totals[row] = partials.totals[row] * correction + v.total(total);
    correction
}

#[inline(always)]
fn add_values<V: Lanes, const FLOAT: usize, const VECTORS: usize, const ROWS: usize>(
    v: V,
    tile: &Tile,
    weights: &[[f32; TILE]; ROWS],
    corrections: [f32; ROWS],
    sums: &mut [f32],
) {
    let (sums, vectors) = (sums.as_chunks_mut::<LANES>().0, tile.head_dim / LANES);
    for first in (0..vectors).step_by(VECTORS) {
        let mut added = [[v.splat(0.0); VECTORS]; ROWS];
        for index in 0..TILE.min(tile.offsets.len()) {
            let value = tile.load::<V, FLOAT, VECTORS>(v, (VALUES, index), first);
            for (added, weights) in added.iter_mut().zip(weights) {
                for (added, &value) in added.iter_mut().zip(&value) {
                    *added = v.mul_add(v.splat(weights[index]), value, *added);
                }
            }
        }
        for row in 0..ROWS {
            for (sum, added) in sums[row * vectors + first..][..VECTORS].iter_mut().zip(added[row]) {
                *sum = cast(v.mul_add(cast(*sum), v.splat(corrections[row]), added));
            }
        }
    }
}
