//! The host's experts of a mixture that is split between the host and a GPU.
//!
//! A route's bits depend on its row and its expert alone: not on the variant, the threads or the other routes. Only
//! which NaN a NaN is may vary. A GPU can give the same bits by the following steps. Each is in f32, rounds to nearest
//! even and keeps subnormals, and nothing is fused but what is written as `fma`.
//!
//! A route is `FC2(activation(FC1(row)))`. The row is widened to f32, and nothing is narrowed on the way. The activation
//! is [`super::activation::apply`], as it is written. Each GEMM's input is padded with zeros to the layout's depth.
//!
//! **Quantized weights.** Each run of 32 inputs `v` becomes a first term:
//!
//! ```text
//! largest = max |v|
//! inverse = 127 / largest, or 0 if that is not finite
//! q[k]    = the nearest integer to v[k] * inverse, ties to even     (0 if some v is not finite)
//! step    = largest / 127                                           (NaN if some v is not finite)
//! ```
//!
//! A second term is made in the same way of `v[k] - q[k] * step`, unless the problem has `int8_activations`. A part is a
//! run, or each half of it where a group has 16 depths. Each term has a `sum` of its own for each channel. It starts at 0,
//! and takes the parts in rising order:
//!
//! ```text
//! dot = the exact integer sum of (code[k] - zero) * q[k]            (FP4: of 2 * value[k] * q[k])
//! sum = fma(dot * step, scale, sum)                                 (FP4: scale * unit for scale)
//! ```
//!
//! FP4's `unit` is 2^-14 in f16 and 2^-126 in bf16.
//!
//! **Unquantized weights** have one `sum`, which starts at 0 and takes spans of 256 depths in rising order. In each span
//! two chains start at 0, and depth `k` does `chain[k / 4 % 2] = fma(weight[k], v[k], chain[k / 4 % 2])`, in rising order.
//! Then `sum = (sum + chain[0]) + chain[1]`.
//!
//! **A channel's result** is `(first sum + second sum) * multiplier + bias`, less what there is none of. For FP4,
//! `multiplier * 0.5` stands for the multiplier.

use std::any::Any;
use std::sync::Mutex;

use super::ahead::Ahead;
use super::disjoint::Bands;
use super::isa::StandardFloats;
use super::round::Round;
use super::routing::Routes;
use super::rows::{F32Run, Int8Run, Rows, Run};
use super::variant::{self, Variant};
use super::{Threads, check_size};
use crate::error::{Error, Result};
use crate::float::{Float, Floats};
use crate::problem;
use crate::quant::Projection;
use crate::quant::cpu::{PANEL, Packed, collected};
use crate::quant::gpu::Layout;

/// An answer is padded to a multiple of this.
const ANSWER_MULTIPLE: usize = 8;
/// The most tokens whose rows are kept for the next run.
const KEPT_TOKENS: usize = 8;

/// What is wanted of a route. Its output is not weighted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Answer {
    /// How many of FC2's channels, in whole panels, the asker computes itself. For those it gets the activation.
    pub skipped: usize,
}

impl Answer {
    pub const OUTPUT: Self = Self { skipped: 0 };

    /// The nearest to skipping this `share` of FC2.
    pub fn skipping(problem: &problem::Moe, share: f64) -> Self {
        Self { skipped: (share * problem.hidden.div_ceil(PANEL) as f64).round() as usize * PANEL }
    }

    /// No answer's widths add up to more.
    pub fn widest(problem: &problem::Moe) -> usize {
        problem.inter.next_multiple_of(ANSWER_MULTIPLE) + problem.hidden.next_multiple_of(ANSWER_MULTIPLE)
    }

    /// Of the activation and of the remaining channels, padded. Either may be 0.
    pub fn widths(self, problem: &problem::Moe) -> [usize; 2] {
        let activation = if self.skipped > 0 { problem.inter } else { 0 };
        [activation, problem.hidden.saturating_sub(self.skipped)].map(|width| width.next_multiple_of(ANSWER_MULTIPLE))
    }
}

/// The inputs of both GEMMs, for up to so many tokens.
struct Scratch<R, Q> {
    tokens: usize,
    input: Rows<R>,
    inner: Rows<Q>,
}

#[derive(Debug)]
pub struct Experts {
    problem: problem::Moe,
    /// FC1 and FC2.
    weights: [Packed; 2],
    variant: &'static Variant,
    /// The rows of an earlier run. Zeroing new ones would hold up every thread.
    kept: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Experts {
    /// Takes the [host's layouts](Layout::on_host) of FC1 and FC2.
    pub fn new(problem: problem::Moe, sources: [(&Layout, &Projection); 2], forced: &[String]) -> Result<Self> {
        let [(layout1, fc1), (layout2, fc2)] = sources;
        assert_eq!(
            (fc1.channels(), fc1.depth()),
            (problem.inter * problem.activation.inputs_per_value(), problem.hidden)
        );
        assert_eq!((fc2.channels(), fc2.depth(), layout2.experts), (problem.hidden, problem.inter, layout1.experts));
        Ok(Self::of(problem, [Packed::shared(layout1, fc1)?, Packed::shared(layout2, fc2)?], forced))
    }

    pub(super) fn of(problem: problem::Moe, weights: [Packed; 2], forced: &[String]) -> Self {
        Self { problem, weights, variant: variant::choose_fused(forced), kept: Mutex::default() }
    }

    pub fn problem(&self) -> &problem::Moe {
        &self.problem
    }

    pub fn count(&self) -> usize {
        self.weights[0].shape.experts
    }

    /// The whole pages that hold FC1 (0) or FC2 (1). Between runs, a GPU may exchange experts in them.
    pub fn memory(&self, index: usize) -> &[u8] {
        &self.weights[index].memory
    }

    /// Writes the row of each route whose place is among these experts, and leaves the others alone.
    ///
    /// `x` is `[token][hidden]`, `places` is `[token][rank]`, and `outputs` is `[route][hidden, padded with zeros]`.
    pub fn run(&self, threads: &dyn Threads, x: &[u8], places: &[i32], outputs: &mut [f32]) -> Result<()> {
        self.answer(threads, x, places, (Answer::OUTPUT, outputs), &|_| {})
    }

    /// The same, where `answers` has such rows of one of the [widths](Answer::widths) and then of the other.
    /// `has_activations` is called at most once, with the former, when they are final.
    pub fn answer(
        &self,
        threads: &dyn Threads,
        x: &[u8],
        places: &[i32],
        (answer, answers): (Answer, &mut [f32]),
        has_activations: &dyn Fn(&[f32]),
    ) -> Result<()> {
        let (problem::Moe { float, hidden, .. }, ranks) = (self.problem, self.problem.ranks());
        let (tokens, stride) = (places.len() / ranks, answer.widths(&self.problem).iter().sum());
        check_size("the input", x, tokens, hidden, float)?;
        check_size("the table of places", bytemuck::cast_slice(places), tokens, ranks, Float::F32)?;
        check_size("the table of answers", bytemuck::cast_slice(answers), places.len(), stride, Float::F32)?;
        if let Some(place) = places.iter().find(|&&place| place < 0) {
            return Err(Error::Invalid(format!("a route has the place {place}")));
        }
        let run = match self.weights.each_ref().map(Packed::is_quantized) {
            _ if tokens == 0 => return Ok(()),
            [true, true] => Self::run_as::<Int8Run, Int8Run>,
            [true, false] => Self::run_as::<Int8Run, F32Run>,
            [false, true] => Self::run_as::<F32Run, Int8Run>,
            [false, false] => Self::run_as::<F32Run, F32Run>,
        };
        let _mode = StandardFloats::enter();
        run(self, threads, x, places, (answer, answers), has_activations)
    }

    fn run_as<R: Run, Q: Run>(
        &self,
        threads: &dyn Threads,
        x: &[u8],
        places: &[i32],
        (answer, answers): (Answer, &mut [f32]),
        has_activations: &dyn Fn(&[f32]),
    ) -> Result<()> {
        let (problem::Moe { float, hidden, inter, .. }, ranks) = (self.problem, self.problem.ranks());
        let ([fc1, fc2], tokens, widths) = (&self.weights, places.len() / ranks, answer.widths(&self.problem));
        let pass =
            Rows::<R>::tokens_per_pass(tokens, self.terms(fc1) * hidden + self.terms(fc2) * ranks * inter, tokens);
        let mut scratch = self.scratch::<R, Q>(pass)?;
        let Scratch { input, inner, .. } = &mut *scratch;
        let all_routes = places.len();
        let (all_activations, outputs) = answers.split_at_mut(all_routes * widths[0]);
        let passes = x.chunks(pass * hidden * float.bytes()).zip(places.chunks(pass * ranks));
        for (first, (x, places)) in (0..).step_by(pass * ranks).zip(passes) {
            let routes = &Routes::group(places.iter().map(|&place| place as usize), ranks, fc1.shape.experts)?;
            if routes.experts.is_empty() {
                continue;
            }
            let fc1 = &Round::of_fc1(fc1, routes, input.terms, &self.problem.activation).in_short_pieces();
            input.load(&Ahead { threads, next: fc1 }, self.variant, Floats { kind: float, bytes: x }, None)?;
            let [activations, rest] = widths.map(|width| first * width..(first + places.len()) * width);
            let fc2 = &Round::new(fc2, routes, inner.terms, 1).skipping(answer.skipped / PANEL).in_short_pieces();
            let ahead = &Ahead { threads, next: fc2 };
            let (team, unrounded) = (if rest.is_empty() { threads } else { ahead }, &mut all_activations[activations]);
            fc1.expand(team, (self.variant, &self.problem), input, inner, (unrounded, widths[0]))?;
            if first + places.len() == all_routes {
                has_activations(all_activations);
            }
            if !rest.is_empty() {
                self.answer_fc2(threads, fc2, inner, answer, &mut outputs[rest])?;
            }
        }
        if let (..=KEPT_TOKENS, Ok(mut kept)) = (scratch.tokens, self.kept.lock()) {
            *kept = Some(scratch);
        }
        Ok(())
    }

    fn scratch<R: Run, Q: Run>(&self, tokens: usize) -> Result<Box<Scratch<R, Q>>> {
        let kept = self.kept.lock().ok().and_then(|mut kept| kept.take()?.downcast::<Scratch<R, Q>>().ok());
        if let Some(kept) = kept.filter(|kept| kept.tokens >= tokens) {
            return Ok(kept);
        }
        let ([fc1, fc2], problem::Moe { hidden, inter, .. }) = (&self.weights, self.problem);
        let input = Rows::with_terms(tokens, hidden, fc1.shape.runs, self.terms(fc1))?;
        let inner = Rows::with_terms(tokens * self.problem.ranks(), inter, fc2.shape.runs, self.terms(fc2))?;
        Ok(Box::new(Scratch { tokens, input, inner }))
    }

    /// Of each row that meets the `weights`.
    fn terms(&self, weights: &Packed) -> usize {
        if weights.is_quantized() && !self.problem.int8_activations { 2 } else { 1 }
    }

    fn answer_fc2<R: Run>(
        &self,
        threads: &dyn Threads,
        fc2: &Round,
        inner: &Rows<R>,
        answer: Answer,
        data: &mut [f32],
    ) -> Result<()> {
        let (stride, channels) = (answer.widths(&self.problem)[1], self.problem.hidden - answer.skipped);
        let rows = &collected(0..fc2.routes.tokens.len() as u32)?;
        Bands { data, stride, starts: &fc2.routes.starts, unit_columns: PANEL }.fill_scattered(
            Some(&fc2.routes.routes),
            threads,
            fc2.grid,
            || fc2.tile(),
            |tile, job, panels, mut window| {
                let real = channels.min(panels.end * PANEL) - panels.start * PANEL;
                tile.each_row(self.variant, &fc2.product(job, &panels, inner, rows), |row, sums| {
                    let (answer, padding) = window.row(row).split_at_mut(real);
                    answer.copy_from_slice(&sums[..real]);
                    padding.fill(0.0);
                });
            },
        )
    }
}
