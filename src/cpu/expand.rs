//! The first half of a mixture: FC1 and the activation.

use super::Threads;
use super::routing::Routes;
use super::rows::{Rows, Run, store};
use super::schedule::Grid;
use super::tile::{MAX_PANELS, Product, Tile, max_panels, panel_grain};
use super::variant::Variant;
use crate::error::Result;
use crate::problem;
use crate::quant::cpu::{PANEL, Packed, RUN};

/// Fills a row of `inner` for each slot. A unit of work is one run of one expert's results, so it can be quantized at
/// once.
pub fn expand<R: Run, Q: Run>(
    threads: &dyn Threads,
    variant: &Variant,
    problem: &problem::Moe,
    fc1: &Packed,
    routes: &Routes,
    x: &Rows<R>,
    inner: &mut Rows<Q>,
) -> Result<()> {
    let problem::Moe { hidden, inter, activation, .. } = *problem;
    let (panels, run_channels) = (fc1.shape.panels, RUN * activation.inputs_per_value());
    let (run_panels, busiest, terms) = (run_channels / PANEL, routes.busiest() * x.terms, inner.terms);
    let grid = Grid {
        jobs: routes.experts.len(),
        units: inter.div_ceil(RUN),
        grain: panel_grain(busiest).div_ceil(run_panels),
        widest: max_panels(busiest) / run_panels,
        cost: routes.tokens.len() * panels * PANEL * hidden,
    };
    inner.bands(&routes.starts, 1).fill(
        threads,
        grid,
        || Tile::new(busiest, max_panels(busiest)),
        |tile, job, runs, mut window| {
            let panel = |run: usize| routes.experts[job] * panels + panels.min(run * run_panels);
            let rows = &routes.tokens[routes.slots(job)];
            let (first, end) = (panel(runs.start), panel(runs.end));
            let next_expert = routes.experts.get(job + 1).filter(|_| runs.end == grid.units);
            let next = next_expert.map_or(end, |expert| expert * panels);
            let product = Product { weights: fc1, panels: first..end, next, x, rows, mean_rows: routes.mean_rows };
            let mut values = [[0.0; RUN]; MAX_PANELS * PANEL / RUN];
            let (values, count) = (&mut values[..runs.len()], inter.min(runs.end * RUN) - runs.start * RUN);
            tile.each_row(variant, &product, |row, sums| {
                let (real, padding) = values.as_flattened_mut().split_at_mut(count);
                variant.activate(&activation, sums, real);
                // Storing a row that is not finite spoils its padding.
                padding.fill(0.0);
                store(variant, terms, values, &mut window, (row, 0));
            });
        },
    )
}
