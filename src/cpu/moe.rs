//! `QMoE` and `MoE`, in two parallel passes: FC1 with the activation, then FC2 with the combine.
#![allow(unsafe_code, reason = "a launch gives its tensors by their addresses")]

use super::disjoint::Bands;
use super::memory::{bytes, bytes_mut};
use super::round::Round;
use super::routing::{Routes, RoutingInputs};
use super::rows::{F32Run, Int8Run, Rows, Run};
use super::schedule::Grid;
use super::tile::{Product, Tile, max_panels, panel_grain};
use super::variant::{self, Variant};
use super::{Context, Threads, check_size};
use crate::backend::{Layer, LayerInputs, Pointer};
use crate::error::{Error, Result};
use crate::float::Floats;
use crate::problem::{self, Routing};
use crate::quant::Projection;
use crate::quant::cpu::{PANEL, Packed, zeroed};

#[derive(Debug)]
pub struct Moe {
    problem: problem::Moe,
    fc1: Packed,
    fc2: Packed,
    /// Of the output.
    pub(super) factor: f32,
    variant: &'static Variant,
}

impl Moe {
    pub fn new(mut problem: problem::Moe, fc1: &Projection, fc2: &Projection, forced: &[String]) -> Result<Self> {
        let (problem::Moe { hidden, inter, .. }, experts) = (problem, problem.all_experts());
        let sizes = |weights: &Projection| (weights.experts(), weights.channels(), weights.depth());
        assert_eq!(sizes(fc1), (experts, inter * problem.activation.inputs_per_value(), hidden));
        assert_eq!(sizes(fc2), (experts, hidden, inter));
        let (fc1, fc2) = (Packed::new(fc1)?, Packed::new(fc2)?);
        problem.int8_activations &= fc1.is_quantized() && fc2.is_quantized();
        Ok(Self { problem, fc1, fc2, factor: 1.0, variant: variant::choose(forced) })
    }

    pub fn run(&self, context: &Context, tokens: usize, x: &[u8], inputs: RoutingInputs, y: &mut [u8]) -> Result<()> {
        let problem::Moe { float, experts, hidden, routing, .. } = self.problem;
        check_size("the input", x, tokens, hidden, float)?;
        check_size("router_probs", inputs.logits, tokens, experts, float)?;
        check_size("the output", y, tokens, hidden, float)?;
        if tokens == 0 {
            return Ok(());
        }
        match inputs.given {
            Some(given) => check_size("router_weights", given, tokens, experts, float)?,
            None if matches!(routing, Routing::Given { .. }) => {
                return Err(Error::Invalid("router_weights is missing".into()));
            }
            None => {}
        }
        if self.problem.int8_activations {
            self.run_as::<Int8Run>(context, tokens, x, inputs, y)
        } else {
            self.run_as::<F32Run>(context, tokens, x, inputs, y)
        }
    }

    fn run_as<R: Run>(
        &self,
        context: &Context,
        tokens: usize,
        x: &[u8],
        inputs: RoutingInputs,
        y: &mut [u8],
    ) -> Result<()> {
        let (problem::Moe { float, hidden, inter, top_k, .. }, ranks) = (self.problem, self.problem.ranks());
        if let Some(log) = context.log {
            log(&format!("variant={} activations={} tokens={tokens} top_k={top_k}", self.variant.name, R::NAME));
        }
        let pass = Rows::<R>::tokens_per_pass(tokens, hidden + ranks * inter, tokens);
        let (mut input, mut inner) = (Rows::<R>::new(pass, hidden)?, Rows::<R>::new(pass * ranks, inter)?);
        let row_bytes = hidden * float.bytes();
        for (index, (x, y)) in x.chunks(pass * row_bytes).zip(y.chunks_mut(pass * row_bytes)).enumerate() {
            let routes = Routes::new(&self.problem, index * pass..index * pass + x.len() / row_bytes, inputs)?;
            input.load(context.threads, self.variant, Floats { kind: float, bytes: x }, None)?;
            let fc1 = Round::of_fc1(&self.fc1, &routes, input.terms, &self.problem.activation);
            fc1.expand(context.threads, (self.variant, &self.problem), &input, &mut inner, (&mut [], 0))?;
            self.combine(context.threads, &routes, &inner, y)?;
        }
        Ok(())
    }

    /// FC2 and the weighted sum. A unit of work is one panel of every expert, added in the order of their indices.
    fn combine<R: Run>(&self, threads: &dyn Threads, routes: &Routes, inner: &Rows<R>, y: &mut [u8]) -> Result<()> {
        let problem::Moe { float, hidden, inter, .. } = self.problem;
        let (mut slots, units) = (zeroed(routes.tokens.len())?, self.fc2.shape.panels);
        slots.iter_mut().zip(0_u32..).for_each(|(slot, index)| *slot = index);
        let tokens = slots.len() / self.problem.ranks();
        let (grain, widest) = (panel_grain(routes.busiest()), max_panels(tokens));
        let grid = Grid { jobs: 1, units, grain, widest, cost: slots.len() * hidden * inter };
        let stride = hidden * float.bytes();
        Bands { data: y, stride, starts: &[0, tokens], unit_columns: PANEL * float.bytes() }.fill(
            threads,
            grid,
            || Ok((Tile::new(routes.busiest(), grid.widest)?, zeroed::<f32>(tokens * grid.widest * PANEL)?)),
            |(tile, totals), _, panels, mut window| {
                let columns = panels.len() * PANEL;
                let totals = &mut totals[..tokens * columns];
                totals.fill(0.0);
                for (job, expert) in routes.experts.iter().enumerate() {
                    let next = match routes.experts.get(job + 1) {
                        Some(expert) => expert * units + panels.start,
                        None => routes.experts[0] * units + panels.end,
                    };
                    let (rows, panels) =
                        (&slots[routes.slots(job)], expert * units + panels.start..expert * units + panels.end);
                    let product =
                        Product { weights: &self.fc2, panels, next, x: inner, rows, mean_rows: routes.mean_rows };
                    tile.each_row(self.variant, &product, |row, sums| {
                        let slot = routes.starts[job] + row;
                        let token = routes.tokens[slot] as usize;
                        let share = routes.shares[routes.routes[slot] as usize] * self.factor;
                        totals[token * columns..].iter_mut().zip(sums).for_each(|(total, sum)| *total += share * *sum);
                    });
                }
                for (token, totals) in totals.chunks_exact(columns).enumerate() {
                    self.variant.narrow(float, totals, window.row(token));
                }
            },
        )
    }
}

impl Layer for Moe {
    fn weight_bytes(&self) -> usize {
        self.fc1.bytes() + self.fc2.bytes()
    }

    unsafe fn launch(&self, context: &Context, rows: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        let problem::Moe { float, hidden, experts, .. } = self.problem;
        let [wide, narrow, single] = [hidden, experts, 1].map(|width| rows * width * float.bytes());
        // SAFETY: the caller's promise.
        unsafe {
            let optional = |array, count| (array != Pointer::NULL).then(|| bytes(array, count));
            let routing = RoutingInputs {
                logits: bytes(inputs.logits, narrow),
                given: optional(inputs.given_weights, narrow),
                score_biases: optional(inputs.score_biases, experts * size_of::<f32>()),
                shared_logits: optional(inputs.shared_logits, single),
            };
            self.run(context, rows, bytes(inputs.x, wide), routing, bytes_mut(output, wide))
        }
    }
}
