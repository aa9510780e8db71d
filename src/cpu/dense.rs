//! `MatMulNBits` and `MatMul`.
#![allow(unsafe_code, reason = "a launch gives its tensors by their addresses")]

use super::disjoint::Bands;
use super::memory::{bytes, bytes_mut};
use super::rows::{F32Run, Int8Run, Rows, Run};
use super::schedule::{CORES, Grid, enough_jobs, even_bands};
use super::tile::{MAX_PANELS, MAX_ROWS, Product, Tile, max_panels, panel_grain};
use super::variant::{self, Variant};
use super::{Context, Threads, check_size};
use crate::backend::{Layer, LayerInputs, Pointer};
use crate::error::Result;
use crate::float::Floats;
use crate::problem::{self, Finish};
use crate::quant::Projection;
use crate::quant::cpu::{PANEL, Packed};

/// Each band unpacks the weights anew.
const MIN_BAND_ROWS: usize = 24;
/// A layer with fewer panels fills no wide tile. It always takes the kernel for few rows, and so keeps its bits.
const NARROW_PANELS: usize = 4;

#[derive(Debug)]
pub struct Dense {
    problem: problem::Dense,
    weights: Packed,
    finish: Finish,
    variant: &'static Variant,
}

impl Dense {
    pub fn new(problem: problem::Dense, weights: &Projection, forced: &[String]) -> Result<Self> {
        Self::finished(problem, weights, Finish::NONE, forced)
    }

    /// With a gate, `weights` have twice the problem's channels.
    pub fn finished(
        mut problem: problem::Dense,
        weights: &Projection,
        finish: Finish,
        forced: &[String],
    ) -> Result<Self> {
        assert_eq!(
            (weights.channels(), weights.depth()),
            (problem.n * finish.activation.inputs_per_value(), problem.k)
        );
        let weights = Packed::new(weights)?;
        problem.int8_activations &= weights.is_quantized();
        Ok(Self { problem, weights, finish, variant: variant::choose(forced) })
    }

    pub fn run(&self, context: &Context, rows: usize, x: &[u8], y: &mut [u8]) -> Result<()> {
        check_size("the input", x, rows, self.problem.k, self.problem.float)?;
        check_size("the output", y, rows, self.problem.n, self.problem.float)?;
        match (rows, self.problem.int8_activations) {
            (0, _) => Ok(()),
            (_, false) => self.run_as::<F32Run>(context, rows, x, y),
            (_, true) => self.run_as::<Int8Run>(context, rows, x, y),
        }
    }

    fn run_as<R: Run>(&self, context: &Context, rows: usize, x: &[u8], y: &mut [u8]) -> Result<()> {
        let problem::Dense { float, n, k, .. } = self.problem;
        if let Some(log) = context.log {
            log(&format!("variant={} activations={} rows={rows} n={n} k={k}", self.variant.name, R::NAME));
        }
        // Bands share no work, so more of them at a time would only take more scratch.
        let bands = enough_jobs(self.weights.shape.panels.div_ceil(max_panels(MAX_ROWS)));
        let pass = Rows::<R>::tokens_per_pass(rows, k, bands * MAX_ROWS);
        let mut input = Rows::<R>::new(pass, k)?;
        for (x, y) in x.chunks(pass * k * float.bytes()).zip(y.chunks_mut(pass * n * float.bytes())) {
            input.load(
                context.threads,
                self.variant,
                Floats { kind: float, bytes: x },
                self.weights.order.as_deref(),
            )?;
            self.multiply(context.threads, &input, y)?;
        }
        Ok(())
    }

    fn multiply<R: Run>(&self, threads: &dyn Threads, x: &Rows<R>, y: &mut [u8]) -> Result<()> {
        let problem::Dense { float, n, k, .. } = self.problem;
        let count = y.len() / (n * float.bytes());
        let (indices, starts) = (Vec::from_iter(0..count as u32), even_bands(count, self.band_rows(count))?);
        let grid = Grid {
            jobs: starts.len() - 1,
            units: self.weights.shape.panels,
            grain: panel_grain(count),
            widest: max_panels(count),
            cost: count * n * k,
        };
        let unit_columns = PANEL / self.finish.activation.inputs_per_value() * float.bytes();
        let output = Bands { data: y, stride: n * float.bytes(), starts: &starts, unit_columns };
        output.fill(
            threads,
            grid,
            || Tile::new(count, grid.widest),
            |tile, band, panels, mut window| {
                let product = Product {
                    weights: &self.weights,
                    next: panels.end,
                    panels,
                    x,
                    rows: &indices[starts[band]..starts[band + 1]],
                    mean_rows: if self.weights.shape.panels < NARROW_PANELS { 1 } else { count },
                };
                tile.each_row(self.variant, &product, |row, sums| self.store(sums, window.row(row)));
            },
        )
    }

    /// A layer with few channels, such as a router, takes more bands to keep the cores busy.
    fn band_rows(&self, rows: usize) -> usize {
        let pieces = self.weights.shape.panels.div_ceil(panel_grain(rows));
        if pieces >= *CORES {
            MAX_ROWS
        } else {
            rows.div_ceil(2 * CORES.div_ceil(pieces)).clamp(MIN_BAND_ROWS, MAX_ROWS)
        }
    }

    fn store(&self, sums: &mut [f32], out: &mut [u8]) {
        let Finish { factor, activation } = self.finish;
        if factor != 1.0 {
            sums.iter_mut().for_each(|sum| *sum *= factor);
        }
        if activation == Finish::NONE.activation {
            return self.variant.narrow(self.problem.float, sums, out);
        }
        let mut values = [0.0; MAX_PANELS * PANEL];
        self.variant.activate(&activation, sums, &mut values);
        self.variant.narrow(self.problem.float, &values, out);
    }
}

impl Layer for Dense {
    fn weight_bytes(&self) -> usize {
        self.weights.bytes()
    }

    unsafe fn launch(
        &self,
        context: &Context,
        rows: usize,
        LayerInputs { x, .. }: LayerInputs,
        output: Pointer,
    ) -> Result<()> {
        let problem::Dense { float, n, k, .. } = self.problem;
        // SAFETY: the caller's promise.
        let (x, y) = unsafe { (bytes(x, rows * k * float.bytes()), bytes_mut(output, rows * n * float.bytes())) };
        self.run(context, rows, x, y)
    }
}
