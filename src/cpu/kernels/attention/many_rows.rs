//! Attention for a block of rows, as in a prefill. A lane is a row, so nothing is summed across lanes, and both products
//! multiply vectors of rows by single elements of a key or a value.

use bytemuck::{cast_slice, cast_slice_mut};

use super::softmax::{NO_SCORE, Partials, cap, exp2};
use super::{BLOCK_ROWS, Piece};
use crate::cpu::convert::widen;
use crate::cpu::isa::{LANES, Lanes, Level, Line, prefetch, unrolled, with_constant};
use crate::quant::cpu::LINE;

/// The keys that are widened at a time.
const TILE: usize = 48;
/// Vectors of rows in a block.
const VECTORS: usize = BLOCK_ROWS / LANES;
/// The keys, or the elements of a value, that are multiplied at a time. It divides the tile and every head.
const STRIP: usize = 4;

/// A float for each row of a block.
type Rows<V> = [<V as Lanes>::Floats; VECTORS];

/// Of scratch: the queries, the sums, a tile's scores, and its keys or values.
pub fn lines(head_dim: usize) -> usize {
    (2 * head_dim + TILE) * VECTORS + TILE * head_dim / LANES
}

pub fn attend<V: Lanes>(v: V, piece: &Piece, scratch: &mut [Line], partials: &mut Partials) {
    with_constant!(USED = piece.visible.len().div_ceil(LANES), VECTORS => {
        v.enter(#[inline(always)] || attend_with::<V, USED>(v, piece, scratch, partials));
    });
}

/// For rows that fill `USED` vectors.
#[inline(always)]
fn attend_with<V: Lanes, const USED: usize>(v: V, piece: &Piece, scratch: &mut [Line], partials: &mut Partials) {
    let head_dim = piece.head_dim;
    let (by_rows, widened) = scratch.split_at_mut((2 * head_dim + TILE) * VECTORS);
    let by_rows: &mut [Rows<V>] = cast_slice_mut(by_rows);
    let widened: &mut [f32] = cast_slice_mut(widened);
    by_rows[..2 * head_dim].fill([v.splat(0.0); VECTORS]);
    let (queries, rest) = by_rows.split_at_mut(head_dim);
    let (sums, scores) = rest.split_at_mut(head_dim);
    for (row, query) in piece.queries.chunks(head_dim).enumerate() {
        for (by_rows, &element) in cast_slice_mut::<_, [f32; BLOCK_ROWS]>(queries).iter_mut().zip(query) {
            by_rows[row] = element;
        }
    }

    let mut largest = [v.splat(NO_SCORE); VECTORS];
    let mut totals = [v.splat(0.0); VECTORS];
    let row_bytes = head_dim * piece.float.bytes();
    let tiles = piece.keys.chunks(TILE * row_bytes).zip(piece.values.chunks(TILE * row_bytes));
    for (index, (keys, values)) in tiles.enumerate() {
        let count = keys.len() / row_bytes;
        widen(v, piece.float, keys, widened);
        for (strip, scores) in scores[..count.next_multiple_of(STRIP)].as_chunks_mut().0.iter_mut().enumerate() {
            for line in (0..STRIP * row_bytes).step_by(LINE) {
                let offset = strip * STRIP * row_bytes + line;
                prefetch(values.as_ptr().wrapping_add(offset), Level::Second);
                prefetch(keys.as_ptr().wrapping_add(keys.len() + offset), Level::Second);
            }
            multiply::<V, USED>(v, queries, &widened[strip * STRIP * head_dim..], [1, head_dim], None, scores);
        }
        let scores = &mut scores[..count];
        cap(cast_slice_mut(scores), piece.softcap);
        mask(piece, index * TILE, cast_slice_mut(scores));
        let corrections = weigh::<V, USED>(v, scores, &mut largest, &mut totals);
        widen(v, piece.float, values, widened);
        for (strip, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
            multiply::<V, USED>(v, scores, &widened[strip * STRIP..], [head_dim, 1], Some(&corrections), sums);
        }
    }

    let rows = piece.visible.len();
    partials.largest[..rows].copy_from_slice(&cast_slice(&largest)[..rows]);
    partials.totals[..rows].copy_from_slice(&cast_slice(&totals)[..rows]);
    for (row, out) in partials.sums.chunks_mut(head_dim).take(rows).enumerate() {
        for (out, by_rows) in out.iter_mut().zip(cast_slice::<_, [f32; BLOCK_ROWS]>(sums)) {
            *out = by_rows[row];
        }
    }
}

/// `out[i] = out[i] * factors + sum over j of vectors[j] * elements[j * strides[0] + i * strides[1]]`. Without `factors`,
/// what `out` held is dropped.
#[inline(always)]
fn multiply<V: Lanes, const USED: usize>(
    v: V,
    vectors: &[Rows<V>],
    elements: &[f32],
    strides: [usize; 2],
    factors: Option<&Rows<V>>,
    out: &mut [Rows<V>; STRIP],
) {
    assert!((vectors.len() - 1) * strides[0] + (STRIP - 1) * strides[1] < elements.len());
    for first in (0..USED).step_by(V::WIDE_TILE) {
        let used = first..USED.min(first + V::WIDE_TILE);
        let mut sums = [[v.splat(0.0); VECTORS]; STRIP];
        for (step, vectors) in vectors.iter().enumerate() {
            unrolled!(index < STRIP, 0 1 2 3 => {
                // SAFETY: the assertion above.
                let element = v.splat(unsafe { *elements.get_unchecked(step * strides[0] + index * strides[1]) });
                for at in used.clone() {
                    sums[index][at - first] = v.mul_add(vectors[at], element, sums[index][at - first]);
                }
            });
        }
        for (out, sums) in out.iter_mut().zip(sums) {
            for at in used.clone() {
                out[at] = match factors {
                    Some(factors) => v.mul_add(out[at], factors[at], sums[at - first]),
                    None => sums[at - first],
                };
            }
        }
    }
}

/// `scores` are those of the keys from `first_key` on.
#[inline(always)]
fn mask(piece: &Piece, first_key: usize, scores: &mut [[f32; BLOCK_ROWS]]) {
    let (first_key, count) = (first_key as isize, scores.len() as isize);
    // Later rows see later keys.
    if piece.visible[piece.visible.len() - 1].start <= first_key && first_key + count <= piece.visible[0].end {
        return;
    }
    let (mut starts, mut ends) = ([0; BLOCK_ROWS], [0; BLOCK_ROWS]);
    for (row, visible) in piece.visible.iter().enumerate() {
        [starts[row], ends[row]] = [visible.start, visible.end].map(|key| (key - first_key).clamp(0, count) as i32);
    }
    for (key, scores) in (0..).zip(scores) {
        for row in 0..BLOCK_ROWS {
            scores[row] = if (starts[row] <= key) & (key < ends[row]) { scores[row] } else { f32::NEG_INFINITY };
        }
    }
}

/// Turns scores into weights, and gives the factors for the earlier sums.
#[inline(always)]
fn weigh<V: Lanes, const USED: usize>(
    v: V,
    scores: &mut [Rows<V>],
    largest: &mut Rows<V>,
    totals: &mut Rows<V>,
) -> Rows<V> {
    let earlier = *largest;
    for scores in &*scores {
        for at in 0..USED {
            largest[at] = v.larger(scores[at], largest[at]);
        }
    }
    let mut corrections = [v.splat(0.0); VECTORS];
    for at in 0..USED {
        corrections[at] = exp2(v, v.sub(earlier[at], largest[at]));
        let mut total = v.splat(0.0);
        for scores in scores.iter_mut() {
            scores[at] = exp2(v, v.sub(scores[at], largest[at]));
            total = v.add(total, scores[at]);
        }
        totals[at] = v.mul_add(totals[at], corrections[at], total);
    }
    corrections
}
