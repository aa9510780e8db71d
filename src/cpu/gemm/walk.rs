//! The two orders in which kernels walk a product, and what they prefetch on the way.

use std::ops::Range;

use bytemuck::cast;

use super::stream::Stream;
use crate::cpu::isa::{Level, Vectors, prefetch, unrolled};
use crate::cpu::rows::Run;
use crate::cpu::tile::Product;
use crate::quant::cpu::{LINE, PANEL, Panel};

/// A few rows of a product times some of its panels, over a range of runs.
pub struct Block<'a, R> {
    pub product: &'a Product<'a, R>,
    pub rows: &'a [u32],
    pub runs: Range<usize>,
    /// From the first row's first channel on.
    sums: &'a mut [f32],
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

    /// Calls `visit(row, panel, sums)` for all of the block.
    #[inline(always)]
    pub fn each_sum<const ROWS: usize, const PANELS: usize>(
        &mut self,
        mut visit: impl FnMut(usize, usize, &mut [f32; PANEL]),
    ) {
        let stride = self.product.panels.len();
        let sums = &mut self.sums.as_chunks_mut::<PANEL>().0[..(ROWS - 1) * stride + PANELS];
        unrolled!(row < ROWS => {
            for panel in 0..PANELS {
                // SAFETY: `sums` ends with the last row's last panel.
                visit(row, panel, unsafe { sums.get_unchecked_mut(row * stride + panel) });
            }
        });
    }

    /// Adds `values` to the block's sums.
    #[inline(always)]
    pub fn add<V: Vectors, const ROWS: usize, const PANELS: usize>(
        mut self,
        v: V,
        values: [[V::Floats; PANELS]; ROWS],
    ) {
        self.each_sum::<ROWS, PANELS>(
            #[inline(always)]
            |row, panel, sum| *sum = cast(v.add(cast(*sum), values[row][panel])),
        );
    }
}

/// The fewest blocks of at most `most` rows. The last two are even, since a few rows alone run slowly.
#[inline(always)]
fn row_blocks(rows: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let mut first = 0;
    std::iter::from_fn(move || {
        let left = rows - first;
        let count = if left > most && left < 2 * most { left.div_ceil(2) } else { left.min(most) };
        first += count;
        (count > 0).then_some(first - count..first)
    })
}

/// For few rows: visits each whole panel in turn, in blocks of at most `most`.
#[inline(always)]
pub fn each_panel<R>(product: &Product<R>, sums: &mut [f32], most: usize, mut visit: impl FnMut(&Stream, Block<R>)) {
    let weights = product.weights;
    for (column, index) in product.panels.clone().enumerate() {
        let stream = Stream::new(product, index);
        for rows in row_blocks(product.rows.len(), most) {
            let sums = &mut sums[rows.start * product.columns() + column * PANEL..];
            visit(&stream, Block { product, rows: &product.rows[rows], runs: 0..weights.shape.runs, sums });
        }
    }
}

/// Some panels of a product, over a range of runs: as much as is unpacked at a time.
pub struct Slice<'a, R> {
    product: &'a Product<'a, R>,
    pub panels: Range<usize>,
    pub runs: Range<usize>,
    sums: &'a mut [f32],
    /// The panels and runs of the next slice.
    next: (Range<usize>, Range<usize>),
}

impl<R> Slice<'_, R> {
    /// Visits the product's rows in blocks of at most `most`. Each prefetches a share of the next slice, so that the
    /// memory works while the kernels do.
    #[inline(always)]
    pub fn each_block(self, most: usize, mut visit: impl FnMut(Block<R>)) {
        let Self { product, runs, sums, next: (next_panels, next_runs), .. } = self;
        let total = product.weights.shape.runs;
        let mut parts = next_panels.flat_map(|index| {
            let Panel { values, scales, zeros, .. } = product.weights.panel(index);
            [values, scales, zeros].map(|part| {
                // Scales may be fewer than runs, so this rounds outwards.
                &part[part.len() * next_runs.start / total..(part.len() * next_runs.end).div_ceil(total)]
            })
        });
        let blocks = product.rows.len().div_ceil(most);
        let bytes: usize = parts.clone().map(|part| part.len().next_multiple_of(LINE)).sum();
        let (share, mut part) = (bytes.div_ceil(blocks * LINE), &[][..]);
        for rows in row_blocks(product.rows.len(), most) {
            let mut left = share;
            while left > 0 {
                if part.is_empty() {
                    let Some(next) = parts.next() else { break };
                    part = next;
                }
                let (now, later) = part.split_at(part.len().min(left * LINE));
                now.chunks(LINE).for_each(|line| prefetch(line.as_ptr(), Level::Second));
                (part, left) = (later, left - now.len().div_ceil(LINE));
            }
            let sums = &mut sums[rows.start * product.columns()..];
            visit(Block { product, rows: &product.rows[rows], runs: runs.clone(), sums });
        }
    }
}

/// For many rows: visits every `width` panels over the first `depth` runs, then over the next, so that those
/// activations stay in cache. Panels that are left over come one at a time.
#[inline(always)]
pub fn each_slice<R>(
    product: &Product<R>,
    sums: &mut [f32],
    (width, depth): (usize, usize),
    mut visit: impl FnMut(Slice<R>),
) {
    let (shape, all) = (&product.weights.shape, &product.panels);
    let panels_from = |first: usize| first..first + if first + width <= all.end { width } else { 1 };
    let runs_from = |first: usize| first..shape.runs.min(first + depth);
    for runs in (0..shape.runs).step_by(depth).map(runs_from) {
        let mut first = all.start;
        while first < all.end {
            let panels = panels_from(first);
            let next = match (panels.end < all.end, runs.end < shape.runs) {
                (true, _) => (panels_from(panels.end), runs.clone()),
                (false, true) => (panels_from(all.start), runs_from(runs.end)),
                (false, false) => (product.next..shape.all_panels().min(product.next + width), runs_from(0)),
            };
            let sums = &mut sums[(first - all.start) * PANEL..];
            first = panels.end;
            visit(Slice { product, panels, runs: runs.clone(), sums, next });
        }
    }
}
