//! One thread's piece of a matrix product.

use std::ops::Range;

use super::isa::Line;
use super::rows::{Rows, Run};
use super::variant::Variant;
use crate::error::Result;
use crate::quant::cpu::{PANEL, Packed, zeroed};

/// The most rows in a product: a slice of their activations and their sums then stay in the L2 cache.
pub const MAX_ROWS: usize = 256;

/// Some rows of activations times some panels of weights. Its sums are indexed `[row][panel][channel]`.
pub struct Product<'a, R> {
    pub weights: &'a Packed,
    pub panels: Range<usize>,
    /// The panel that this thread is likely to read after them. It need not exist.
    pub next: usize,
    pub x: &'a Rows<R>,
    /// Indices into `x`. A kernel is given those of its stored rows.
    pub rows: &'a [u32],
    /// The mean rows per expert. Kernels that round differently are chosen by this, so that no token's bits depend on
    /// where the others are routed.
    pub mean_rows: usize,
}

impl<R> Product<'_, R> {
    pub fn columns(&self) -> usize {
        self.panels.len() * PANEL
    }
}

/// The most panels in any product.
pub const MAX_PANELS: usize = 32;
/// Up to this many rows, kernels take one panel at a time.
const FEW_ROWS: usize = 16;

/// The most panels in a product. Few rows take more, for longer sequential reads of the weights.
pub fn max_panels(rows: usize) -> usize {
    if rows <= FEW_ROWS { MAX_PANELS } else { 16 }
}

/// What a product's panels should be a multiple of: as many as the widest kernel takes together.
pub fn panel_grain(rows: usize) -> usize {
    if rows <= FEW_ROWS { 1 } else { 4 }
}

/// Room for a product's sums.
pub struct Tile(Vec<Line>);

impl Tile {
    /// For so many stored rows.
    pub fn new(rows: usize, panels: usize) -> Result<Self> {
        zeroed(rows.min(MAX_ROWS) * panels).map(Self)
    }

    /// Calls `finish(index, sums)` for each of the product's rows, with the bias added. Takes any number of rows.
    pub fn each_row<R: Run>(
        &mut self,
        variant: &Variant,
        product: &Product<R>,
        mut finish: impl FnMut(usize, &mut [f32]),
    ) {
        let (terms, columns, mut stored) = (product.x.terms, product.columns(), [0; MAX_ROWS]);
        for (band, mut rows) in product.rows.chunks(MAX_ROWS / terms).enumerate() {
            if terms > 1 {
                let indices = rows.iter().flat_map(|row| row * terms as u32..(row + 1) * terms as u32);
                stored.iter_mut().zip(indices).for_each(|(stored, index)| *stored = index);
                rows = &stored[..rows.len() * terms];
            }
            let sums = bytemuck::cast_slice_mut(&mut self.0[..rows.len() * product.panels.len()]);
            sums.fill(0.0);
            R::multiply(variant, &Product { rows, panels: product.panels.clone(), ..*product }, sums);
            complete(product, sums);
            for (row, sums) in sums.chunks_exact_mut(terms * columns).enumerate() {
                finish(band * (MAX_ROWS / terms) + row, &mut sums[..columns]);
            }
        }
    }
}

/// Leaves each row's result in the sums of its first term.
fn complete<R>(product: &Product<R>, sums: &mut [f32]) {
    let (columns, stride) = (product.columns(), product.x.terms * product.columns());
    for row in sums.chunks_exact_mut(stride) {
        let (first, others) = row.split_at_mut(columns);
        for other in others.chunks_exact(columns) {
            first.iter_mut().zip(other).for_each(|(sum, other)| *sum += other);
        }
    }
    for (column, panel) in product.panels.clone().enumerate() {
        if let Some(multipliers) = product.weights.multipliers(panel) {
            for row in sums.chunks_exact_mut(stride) {
                row[column * PANEL..][..PANEL].iter_mut().zip(multipliers).for_each(|(sum, factor)| *sum *= factor);
            }
        }
        // The bias comes last: partial sums that later cancel would round it away.
        if let Some(bias) = product.weights.panel(panel).bias.first_chunk::<PANEL>() {
            for row in sums.chunks_exact_mut(stride) {
                row[column * PANEL..][..PANEL].iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            }
        }
    }
}
