//! Attention for a block of rows, as in a prefill. A lane is a row, so nothing is summed across lanes, and both products
//! multiply vectors of rows by single elements of a key or a value.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::context::{KEYS, VALUES};
use super::softmax::{NO_SCORE, PRECISE, Partials, cap, exp2};
use super::{BLOCK_ROWS, Piece};
use crate::cpu::convert::widen;
use crate::cpu::isa::{LANES, Lanes, Level, Line, prefetch, unrolled, with_constant};
use crate::quant::cpu::LINE;

/// The keys that are taken at a time.
pub const TILE: usize = 64;
/// Vectors of rows in a block.
pub const VECTORS: usize = BLOCK_ROWS / LANES;
/// The keys, or the elements of a value, that are multiplied at a time. It divides the tile and every head.
pub const STRIP: usize = 4;

/// A float for each row of a block.
pub type Rows<V> = [<V as Lanes>::Floats; VECTORS];

/// A piece's two products, for rows that fill `USED` vectors.
pub trait Products<V: Lanes> {
    /// For the weights.
    const SERIES: &[f32];

    /// Fills `scores` for the `keys` of a tile, and on to a whole strip with anything.
    fn scores<const USED: usize>(&mut self, keys: Range<usize>, scores: &mut [Rows<V>]);
    /// Multiplies `sums` by `corrections`, and adds the values of `keys` times their `weights`, which it may overwrite.
    fn add_values<const USED: usize>(
        &mut self,
        keys: Range<usize>,
        weights: &mut [Rows<V>],
        corrections: &Rows<V>,
        sums: &mut [Rows<V>],
    );
}

/// Of scratch: the queries, the sums, a tile's scores, and its keys or values.
pub fn lines(head_dim: usize) -> usize {
    (2 * head_dim + TILE) * VECTORS + TILE * head_dim / LANES
}

/// With products in f32.
pub fn attend<V: Lanes>(v: V, piece: &Piece, scratch: &mut [Line], partials: &mut Partials) {
    with_constant!(USED = piece.visible.len().div_ceil(LANES), VECTORS => v.enter(#[inline(always)] || {
        let (queries, scratch) = scratch.split_at_mut(piece.head_dim * VECTORS);
        let (widened, scratch) = scratch.split_at_mut(TILE * piece.head_dim / LANES);
        let queries: &mut [[f32; BLOCK_ROWS]] = cast_slice_mut(queries);
        queries.fill([0.0; BLOCK_ROWS]);
        for (row, query) in piece.queries.chunks(piece.head_dim).enumerate() {
            for (by_rows, &element) in queries.iter_mut().zip(query) {
                by_rows[row] = element;
            }
        }
        let products = FloatProducts { v, piece, queries: cast_slice(queries), widened: cast_slice_mut(widened) };
        attend_with::<V, _, USED>(v, piece, products, scratch, partials);
    }));
}

#[inline(always)]
pub fn attend_with<V: Lanes, P: Products<V>, const USED: usize>(
    v: V,
    piece: &Piece,
    mut products: P,
    scratch: &mut [Line],
    partials: &mut Partials,
) {
    let head_dim = piece.head_dim;
    let (sums, scores) =
        cast_slice_mut::<_, Rows<V>>(&mut scratch[..(head_dim + TILE) * VECTORS]).split_at_mut(head_dim);
    sums.fill([v.splat(0.0); VECTORS]);
    let mut largest = [v.splat(NO_SCORE); VECTORS];
    let mut totals = [v.splat(0.0); VECTORS];
    let count = piece.context.count;
    for first in (0..count).step_by(TILE) {
        let keys = first..count.min(first + TILE);
        products.scores::<USED>(keys.clone(), scores);
        let used = &mut scores[..keys.len()];
        cap(cast_slice_mut(used), piece.softcap);
        mask(piece, first, cast_slice_mut(used));
        let corrections = weigh::<V, P, USED>(v, used, &mut largest, &mut totals);
        products.add_values::<USED>(keys, scores, &corrections, sums);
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

struct FloatProducts<'a, V: Lanes> {
    v: V,
    piece: &'a Piece<'a>,
    /// By element.
    queries: &'a [Rows<V>],
    widened: &'a mut [f32],
}

impl<V: Lanes> FloatProducts<'_, V> {
    /// Brings the keys or the values of a tile into `widened`.
    #[inline(always)]
    fn widen(&mut self, part: usize, keys: Range<usize>) {
        let mut done = 0;
        for span in self.piece.context.spans(part, keys) {
            widen(self.v, self.piece.float, span, &mut self.widened[done..]);
            done += span.len() / self.piece.float.bytes();
        }
    }

    /// The keys or the values from `first` on, which need not exist.
    #[inline(always)]
    fn prefetch_strip(&self, part: usize, first: usize) {
        let Piece { context, head_dim, float, .. } = self.piece;
        for key in first..first + STRIP {
            let row = context.arrays[part].at(context.offset(key));
            for line in (0..head_dim * float.bytes()).step_by(LINE) {
                prefetch(row.at(line).0 as *const u8, Level::Second);
            }
        }
    }
}

impl<V: Lanes> Products<V> for FloatProducts<'_, V> {
    const SERIES: &'static [f32] = PRECISE;

    #[inline(always)]
    fn scores<const USED: usize>(&mut self, keys: Range<usize>, scores: &mut [Rows<V>]) {
        let (v, piece) = (self.v, self.piece);
        self.widen(KEYS, keys.clone());
        for first in (0..keys.len()).step_by(STRIP) {
            self.prefetch_strip(VALUES, keys.start + first);
            self.prefetch_strip(KEYS, keys.end + first);
            multiply::<V, _, _, USED>(
                (self.queries, &self.widened[first * piece.head_dim..], [1, piece.head_dim]),
                #[inline(always)]
                |query, key, sum| v.mul_add(query, v.splat(key), sum),
                #[inline(always)]
                |index, at, sum| scores[first + index][at] = sum,
            );
        }
    }

    #[inline(always)]
    fn add_values<const USED: usize>(
        &mut self,
        keys: Range<usize>,
        weights: &mut [Rows<V>],
        corrections: &Rows<V>,
        sums: &mut [Rows<V>],
    ) {
        let (v, piece) = (self.v, self.piece);
        // Keys that serve as values are still there.
        if piece.context.arrays[KEYS] != piece.context.arrays[VALUES] {
            self.widen(VALUES, keys.clone());
        }
        for (strip, sums) in sums.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
            multiply::<V, _, _, USED>(
                (&weights[..keys.len()], &self.widened[strip * STRIP..], [piece.head_dim, 1]),
                #[inline(always)]
                |weight, value, sum| v.mul_add(weight, v.splat(value), sum),
                #[inline(always)]
                |index, at, sum| sums[index][at] = v.mul_add(sums[index][at], corrections[at], sum),
            );
        }
    }
}

/// For each `i` of a strip, and each `at` of the vectors that are used, calls `finish(i, at, sum)` with the sum over `j`
/// of `vectors[j][at] * elements[j * strides[0] + i * strides[1]]`.
#[inline(always)]
pub fn multiply<V: Lanes, Vector: Pod, Element: Copy, const USED: usize>(
    (vectors, elements, strides): (&[[Vector; VECTORS]], &[Element], [usize; 2]),
    mul_add: impl Fn(Vector, Element, Vector) -> Vector,
    mut finish: impl FnMut(usize, usize, Vector),
) {
    assert!((vectors.len() - 1) * strides[0] + (STRIP - 1) * strides[1] < elements.len());
    for first in (0..USED).step_by(V::WIDE_TILE) {
        let used = first..USED.min(first + V::WIDE_TILE);
        let mut sums = [[Vector::zeroed(); VECTORS]; STRIP];
        for (step, vectors) in vectors.iter().enumerate() {
            unrolled!(index < STRIP, 0 1 2 3 => {
                // SAFETY: the assertion above.
                let element = unsafe { *elements.get_unchecked(step * strides[0] + index * strides[1]) };
                for at in used.clone() {
                    sums[index][at - first] = mul_add(vectors[at], element, sums[index][at - first]);
                }
            });
        }
        unrolled!(index < STRIP, 0 1 2 3 => {
            for at in used.clone() {
                finish(index, at, sums[index][at - first]);
            }
        });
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
fn weigh<V: Lanes, P: Products<V>, const USED: usize>(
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
        corrections[at] = exp2(v, v.sub(earlier[at], largest[at]), PRECISE);
        let mut total = v.splat(0.0);
        for scores in scores.iter_mut() {
            scores[at] = exp2(v, v.sub(scores[at], largest[at]), P::SERIES);
            total = v.add(total, scores[at]);
        }
        totals[at] = v.mul_add(totals[at], corrections[at], total);
    }
    corrections
}
