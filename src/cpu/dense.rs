//! `MatMulNBits`.

use super::disjoint::Bands;
use super::rows::{self, F32Run, Int8Run, Rows, Run};
use super::schedule::{Grid, enough_jobs, even_bands};
use super::tile::{MAX_ROWS, Product, Tile, max_panels, panel_grain};
use super::variant::{self, Variant};
use super::{Context, Threads, check_size};
use crate::error::Result;
use crate::float::Floats;
use crate::problem;
use crate::quant::Projection;
use crate::quant::cpu::{PANEL, Packed};

#[derive(Debug)]
pub struct Dense {
    problem: problem::Dense,
    weights: Packed,
    variant: &'static Variant,
}

impl Dense {
    pub fn new(mut problem: problem::Dense, weights: &Projection, forced: &[String]) -> Result<Self> {
        assert_eq!((weights.channels(), weights.depth()), (problem.n, problem.k));
        let weights = Packed::new(weights)?;
        problem.int8_activations &= weights.is_quantized();
        Ok(Self { problem, weights, variant: variant::choose(forced) })
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.bytes()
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
        let (indices, starts) = (Vec::from_iter(0..count as u32), even_bands(count, MAX_ROWS));
        let grid = Grid {
            jobs: starts.len() - 1,
            units: self.weights.shape.panels,
            grain: panel_grain(count),
            widest: max_panels(count),
            cost: count * n * k,
        };
        let output = Bands { data: y, stride: n * float.bytes(), starts: &starts, unit_columns: PANEL * float.bytes() };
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
                    mean_rows: count,
                };
                tile.each_row(self.variant, &product, |row, sums| rows::store(float, sums, window.row(row)));
            },
        )
    }
}
