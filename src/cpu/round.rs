//! One GEMM over all the routes of a mixture, cut up by expert and by channel.

use std::ops::Range;

use super::Threads;
use super::disjoint::Bands;
use super::routing::Routes;
use super::rows::{Rows, Run, store};
use super::schedule::Grid;
use super::tile::{MAX_PANELS, Product, Tile, max_panels, panel_grain};
use super::variant::Variant;
use crate::error::Result;
use crate::problem::{self, Activation};
use crate::quant::cpu::{PANEL, Packed, RUN};

/// The values in a short piece, unless a unit has more. The threads then wait less for the round's last one.
const SHORT_PIECE_BYTES: usize = 64 << 10;

pub struct Round<'a> {
    pub weights: &'a Packed,
    pub routes: &'a Routes,
    /// A job is one of the routes', and a unit is `unit_panels` of its expert.
    pub grid: Grid,
    unit_panels: usize,
    /// Of each expert. Those before it are left out.
    first_panel: usize,
    /// The most stored rows in a job.
    busiest: usize,
}

impl<'a> Round<'a> {
    /// For input rows of so many `terms`.
    pub fn new(weights: &'a Packed, routes: &'a Routes, terms: usize, unit_panels: usize) -> Self {
        let (shape, busiest) = (weights.shape, routes.busiest() * terms);
        let grid = Grid {
            jobs: routes.experts.len(),
            units: shape.panels.div_ceil(unit_panels),
            grain: panel_grain(busiest).div_ceil(unit_panels),
            widest: max_panels(busiest) / unit_panels,
            cost: routes.tokens.len() * shape.panels * PANEL * shape.runs * RUN,
        };
        Self { weights, routes, grid, unit_panels, first_panel: 0, busiest }
    }

    /// A unit makes one run of activated results, so it can be quantized at once.
    pub fn of_fc1(fc1: &'a Packed, routes: &'a Routes, terms: usize, activation: &Activation) -> Self {
        Self::new(fc1, routes, terms, RUN * activation.inputs_per_value() / PANEL)
    }

    /// Without the first `panels` of each expert, which are whole units.
    pub fn skipping(mut self, panels: usize) -> Self {
        let units = self.grid.units - panels / self.unit_panels;
        self.grid = Grid { units, cost: self.grid.cost / self.grid.units * units, ..self.grid };
        Self { first_panel: panels, ..self }
    }

    /// With short pieces, where the rows are so few that those cost nothing.
    pub fn in_short_pieces(mut self) -> Self {
        if panel_grain(self.busiest) == 1 {
            let unit_bytes = self.unit_panels * self.weights.panel(0).values.len();
            self.grid.widest = (SHORT_PIECE_BYTES / unit_bytes).clamp(1, self.grid.widest);
        }
        self
    }

    pub fn tile(&self) -> Result<Tile> {
        Tile::new(self.busiest, max_panels(self.busiest))
    }

    pub fn panels(&self, job: usize, units: &Range<usize>) -> Range<usize> {
        let (panels, first) = (self.weights.shape.panels, self.first_panel);
        let panel = |unit: usize| self.routes.experts[job] * panels + panels.min(first + unit * self.unit_panels);
        panel(units.start)..panel(units.end)
    }

    /// `rows` has each slot's index in `x`.
    pub fn product<R>(&self, job: usize, units: &Range<usize>, x: &'a Rows<R>, rows: &'a [u32]) -> Product<'a, R> {
        let (Self { weights, routes, .. }, panels) = (self, self.panels(job, units));
        let next_expert = routes.experts.get(job + 1).filter(|_| units.end == self.grid.units);
        let next = next_expert.map_or(panels.end, |expert| expert * weights.shape.panels + self.first_panel);
        Product { weights, panels, next, x, rows: &rows[routes.slots(job)], mean_rows: routes.mean_rows }
    }

    /// Runs a round [of FC1](Self::of_fc1) and the activation, which fill a row of `inner` for each slot. `unrounded`
    /// gets them too, as `[route][stride]`, unless it is empty.
    pub fn expand<R: Run, Q: Run>(
        &self,
        threads: &dyn Threads,
        (variant, problem): (&Variant, &problem::Moe),
        x: &Rows<R>,
        inner: &mut Rows<Q>,
        (unrounded, stride): (&mut [f32], usize),
    ) -> Result<()> {
        let (problem::Moe { inter, activation, .. }, terms) = (*problem, inner.terms);
        let Routes { starts, routes, tokens, .. } = self.routes;
        let copy = (!unrounded.is_empty()).then_some(Bands { data: unrounded, stride, starts, unit_columns: RUN });
        inner.bands(starts, 1)?.fill_beside(
            copy.map(|copy| (copy, &routes[..])),
            threads,
            self.grid,
            || self.tile(),
            |tile, job, runs, mut window, mut copy| {
                let mut values = [[0.0; RUN]; MAX_PANELS * PANEL / RUN];
                let (values, count) = (&mut values[..runs.len()], inter.min(runs.end * RUN) - runs.start * RUN);
                tile.each_row(variant, &self.product(job, &runs, x, tokens), |row, sums| {
                    let (real, padding) = values.as_flattened_mut().split_at_mut(count);
                    variant.activate(&activation, sums, real);
                    // Storing a row that is not finite spoils its padding.
                    padding.fill(0.0);
                    if let Some(copy) = copy.as_mut().map(|copy| copy.row(row)) {
                        copy.copy_from_slice(&values.as_flattened()[..copy.len()]);
                    }
                    store(variant, terms, values, &mut window, (row, 0));
                });
            },
        )
    }
}
