//! What the f32 and the int8 kernels share: loads from a panel, and the walk over a product.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{cast, pod_read_unaligned};

use crate::cpu::rows::Run;
use crate::cpu::tile::Product;
use crate::float::Float;
use crate::quant::cpu::{PANEL, Panel};

/// A value for each channel of a panel.
pub type Lanes = [__m256; 2];
/// A word for each channel of a panel.
pub type Line = [__m256i; 2];

/// How far ahead of a sequential read to prefetch, in bytes of values: enough to cover the memory's latency.
const AHEAD: usize = 2048;

/// `for $index in 0..8`, unrolled whatever the body's size.
macro_rules! eight_times {
    ($index:ident => $body:block) => {
        $crate::cpu::avx2::panel::eight_times!($index in 0 1 2 3 4 5 6 7 => $body)
    };
    ($index:ident in $($value:literal)* => $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}
pub(super) use eight_times;

/// The floats of row `index` of `part`, which is indexed `[row][channel]`.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn floats(kind: Float, part: &[u8], index: usize) -> Lanes {
    let halves = || cast::<[u8; 32], [__m128i; 2]>(part.as_chunks().0[index]);
    match kind {
        Float::F32 => cast::<[u8; 64], _>(part.as_chunks().0[index]),
        Float::F16 => [_mm256_cvtph_ps(halves()[0]), _mm256_cvtph_ps(halves()[1])],
        Float::Bf16 => {
            let widen = |half| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(half)));
            [widen(halves()[0]), widen(halves()[1])]
        }
    }
}

/// The zero points of `group` as 32-bit integers, or `midpoint` if the panel has none.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn zeros(panel: &Panel, group: usize, midpoint: i32) -> Line {
    let Some(bytes) = panel.zeros.as_chunks::<PANEL>().0.get(group) else { return [_mm256_set1_epi32(midpoint); 2] };
    let widen = |bytes| _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(pod_read_unaligned(bytes)));
    [widen(&bytes[..8]), widen(&bytes[8..])]
}

/// A slice's panel, and where to prefetch while reading it. The addresses are only hints, and may be invalid.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub panel: Panel<'a>,
    values_ahead: *const u8,
    scales_ahead: *const u8,
}

impl<'a> Stream<'a> {
    /// For a panel that is read whole, and followed by its neighbour.
    fn sequential(panel: Panel<'a>) -> Self {
        let ahead = |part: &[u8], bytes| part.as_ptr().wrapping_add(bytes);
        Self { panel, values_ahead: ahead(panel.values, AHEAD), scales_ahead: ahead(panel.scales, AHEAD / 4) }
    }

    /// For a slice that is followed by one of `next`, which starts `runs` further on, or back if negative.
    fn jumping(panel: Panel<'a>, next: Panel, runs: isize, total: usize) -> Self {
        let ahead = |part: &[u8]| match runs {
            0 => part.as_ptr(),
            _ => part.as_ptr().wrapping_offset(part.len() as isize * runs / total as isize),
        };
        Self { panel, values_ahead: ahead(next.values), scales_ahead: ahead(next.scales) }
    }

    /// Goes with a read of `bytes` at `offset` in the panel's values.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn prefetch_values(&self, offset: usize, bytes: usize) {
        for line in 0..bytes / size_of::<Line>() {
            _mm_prefetch::<_MM_HINT_T0>(self.values_ahead.wrapping_add(offset + line * size_of::<Line>()).cast());
        }
    }

    /// The scales of `group`. Prefetches those ahead.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn scales(&self, kind: Float, group: usize) -> Lanes {
        _mm_prefetch::<_MM_HINT_T0>(self.scales_ahead.wrapping_add(group * PANEL * kind.bytes()).cast());
        floats(kind, self.panel.scales, group)
    }
}

/// A few rows of a product times one of its panels, over a range of runs.
pub struct Block<'a, R> {
    pub product: &'a Product<'a, R>,
    pub rows: &'a [u32],
    pub runs: Range<usize>,
    /// From the first row's first channel on.
    pub sums: &'a mut [f32],
}

impl<'a, R: Run> Block<'a, R> {
    #[inline(always)]
    pub fn x<const ROWS: usize>(&self) -> [&'a [R]; ROWS] {
        let mut x = [&[][..]; ROWS];
        for (x, &row) in x.iter_mut().zip(&self.rows[..ROWS]) {
            *x = &self.product.x.row(row as usize)[self.runs.start..][..self.runs.len()];
        }
        x
    }

    #[inline(always)]
    pub fn sums<const ROWS: usize>(self) -> [&'a mut [f32; PANEL]; ROWS] {
        let mut rows = self.sums.chunks_mut(self.product.columns());
        std::array::from_fn(|_| {
            rows.next().and_then(<[f32]>::first_chunk_mut).expect("a product has sums for each row")
        })
    }
}

/// `sum + a * b`.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn add_product(sum: Lanes, a: Lanes, b: Lanes) -> Lanes {
    [_mm256_fmadd_ps(a[0], b[0], sum[0]), _mm256_fmadd_ps(a[1], b[1], sum[1])]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn add(a: Lanes, b: Lanes) -> Lanes {
    [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])]
}

/// One panel of a product, over a range of runs.
pub struct Slice<'a, R> {
    product: &'a Product<'a, R>,
    pub stream: Stream<'a>,
    pub runs: Range<usize>,
    sums: &'a mut [f32],
}

impl<R> Slice<'_, R> {
    /// Visits the product's rows in the fewest even blocks of at most `most`.
    #[inline(always)]
    pub fn each_block(&mut self, most: usize, mut visit: impl FnMut(Block<R>)) {
        let (product, mut first) = (self.product, 0);
        while first < product.rows.len() {
            let left = product.rows.len() - first;
            let count = if left > most && left < 2 * most { left.div_ceil(2) } else { left.min(most) };
            let (rows, sums) = (&product.rows[first..first + count], &mut self.sums[first * product.columns()..]);
            visit(Block { product, rows, runs: self.runs.clone(), sums });
            first += count;
        }
    }
}

/// Visits every panel over the first `depth` runs, then over the next, so that those activations stay in cache.
/// With no depth, a slice is a whole panel.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn each_slice<R>(product: &Product<R>, sums: &mut [f32], depth: Option<usize>, mut visit: impl FnMut(Slice<R>)) {
    let (weights, panels) = (product.weights, &product.panels);
    let (total, last) = (weights.shape.runs, weights.shape.experts * weights.shape.panels - 1);
    let (streams, depth) = (depth.is_none(), depth.unwrap_or(total));
    for first in (0..total).step_by(depth) {
        let runs = first..total.min(first + depth);
        for (column, index) in panels.clone().enumerate() {
            let (next, next_run) = match (index + 1 < panels.end, runs.end < total) {
                (true, _) => (index + 1, first),
                (false, true) => (panels.start, runs.end),
                (false, false) => (product.next, 0),
            };
            let stream = if streams && next == index + 1 {
                Stream::sequential(weights.panel(index))
            } else {
                let next = weights.panel(next.min(last));
                Stream::jumping(weights.panel(index), next, next_run as isize - first as isize, total)
            };
            visit(Slice { product, stream, runs: runs.clone(), sums: &mut sums[column * PANEL..] });
        }
    }
}
