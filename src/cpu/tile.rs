//! One thread's piece of a matrix product.

use std::ops::Range;
use std::slice::ChunksExactMut;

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
    /// Indices into `x`.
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
        for (band, rows) in product.rows.chunks(MAX_ROWS).enumerate() {
            let sums = self.multiply(variant, &Product { rows, panels: product.panels.clone(), ..*product });
            sums.enumerate().for_each(|(row, sums)| finish(band * MAX_ROWS + row, sums));
        }
    }

    fn multiply<R: Run>(&mut self, variant: &Variant, product: &Product<R>) -> ChunksExactMut<'_, f32> {
        let columns = product.columns();
        let sums = bytemuck::cast_slice_mut(&mut self.0[..product.rows.len() * product.panels.len()]);
        sums.fill(0.0);
        R::multiply(variant, product, sums);
        // The bias comes last: partial sums that later cancel would round it away.
        for (column, panel) in product.panels.clone().enumerate() {
            let Some(bias) = product.weights.panel(panel).bias.first_chunk::<PANEL>() else { break };
            for row in sums.chunks_exact_mut(columns) {
                row[column * PANEL..][..PANEL].iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            }
        }
        sums.chunks_exact_mut(columns)
    }
}
