//! Chooses each token's experts, and groups the choices by expert.

use std::ops::Range;

use super::activation::sigmoid;
use super::tile::MAX_ROWS;
use crate::error::Result;
use crate::float::Floats;
use crate::problem::{Moe, Routing};
use crate::quant::cpu::zeroed;

/// How far below a pick, relative to their size, the sparse mixer still counts other logits.
const MIXER_MARGIN: f32 = 0.02;

/// A slot is one token's choice of one expert. Slots are sorted by expert, then by token.
pub struct Routes {
    /// The experts that some token chose, in rising order. One with more than [`MAX_ROWS`] slots is there several times.
    pub experts: Vec<usize>,
    /// The first slot of each of `experts`, then the number of slots.
    pub starts: Vec<usize>,
    /// By slot.
    pub tokens: Vec<u32>,
    /// By slot. A route is `token * ranks + rank`.
    pub routes: Vec<u32>,
    /// By route, where the routing is ours.
    pub shares: Vec<f32>,
    /// Slots per expert, chosen or not.
    pub mean_rows: usize,
}

/// The bytes of a call's [`LayerInputs`](crate::backend::LayerInputs).
#[derive(Clone, Copy, Default)]
pub struct RoutingInputs<'a> {
    pub logits: &'a [u8],
    pub given: Option<&'a [u8]>,
    pub score_biases: Option<&'a [u8]>,
    pub shared_logits: Option<&'a [u8]>,
}

impl Routes {
    /// For some of a call's `tokens`, which it numbers from 0.
    pub fn new(problem: &Moe, tokens: Range<usize>, inputs: RoutingInputs) -> Result<Self> {
        let (&Moe { float, experts, top_k, routing, shared, .. }, ranks) = (problem, problem.ranks());
        let (slots, floats) = (tokens.len() * ranks, |bytes| Floats { kind: float, bytes });
        let (mut picks, mut shares, mut row) = (zeroed(slots)?, zeroed(slots)?, zeroed(experts)?);
        for (token, (picks, shares)) in tokens.zip(picks.chunks_exact_mut(ranks).zip(shares.chunks_exact_mut(ranks))) {
            floats(inputs.logits).read(token * experts, &mut row);
            for (score, bias) in row.iter_mut().zip(inputs.score_biases.unwrap_or_default().as_chunks().0) {
                *score = sigmoid(*score) + f32::from_le_bytes(*bias);
            }
            pick(&row, &mut picks[..top_k]);
            let given = |expert| floats(inputs.given.unwrap_or(inputs.logits)).get(token * experts + expert);
            weigh(routing, &row, &picks[..top_k], given, &mut shares[..top_k]);
            picks[top_k..].iter_mut().zip(experts..).for_each(|(pick, expert)| *pick = expert);
            let gate = inputs.shared_logits.map_or(1.0, |logits| sigmoid(floats(logits).get(token)));
            shares[top_k..].fill(shared.weight * gate);
        }
        let mean_rows = picks.len() / ranks * top_k / experts;
        Ok(Self { shares, mean_rows, ..Self::group(picks.iter().copied(), ranks, problem.all_experts())? })
    }

    /// A counting sort of each route's pick. Those that are not among the `experts` get no slot.
    pub fn group(picks: impl Iterator<Item = usize> + Clone, ranks: usize, experts: usize) -> Result<Self> {
        let picks = picks.enumerate().filter(|&(_, expert)| expert < experts);
        let mut next = zeroed::<usize>(experts)?;
        picks.clone().for_each(|(_, expert)| next[expert] += 1);
        // A shared expert's many rows would make pieces of work that the other threads wait for.
        let jobs = next.iter().map(|count| count.div_ceil(MAX_ROWS)).sum();
        let (mut experts, mut starts, mut job) = (zeroed(jobs)?, zeroed(jobs + 1)?, 0);
        for (expert, next) in next.iter_mut().enumerate() {
            let end = starts[job] + std::mem::replace(next, starts[job]);
            while starts[job] < end {
                (experts[job], starts[job + 1]) = (expert, end.min(starts[job] + MAX_ROWS));
                job += 1;
            }
        }
        let (mut tokens, mut routes) = (zeroed(starts[jobs])?, zeroed(starts[jobs])?);
        for (route, expert) in picks {
            (tokens[next[expert]], routes[next[expert]]) = ((route / ranks) as u32, route as u32);
            next[expert] += 1;
        }
        Ok(Self { experts, starts, tokens, routes, shares: Vec::new(), mean_rows: 0 })
    }

    /// The slots of `experts[job]`.
    pub fn slots(&self, job: usize) -> Range<usize> {
        self.starts[job]..self.starts[job + 1]
    }

    /// The most slots that one job has.
    pub fn busiest(&self) -> usize {
        (0..self.experts.len()).map(|job| self.slots(job).len()).max().unwrap_or(0)
    }
}

/// The indices of the largest logits, best first. They are distinct whatever the logits are.
pub fn pick(logits: &[f32], picks: &mut [usize]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = expert.min(picks.len());
        while place > 0 && logit > logits[picks[place - 1]] {
            if place < picks.len() {
                picks[place] = picks[place - 1];
            }
            place -= 1;
        }
        if place < picks.len() {
            picks[place] = expert;
        }
    }
}

/// `given` is the weight that an expert was given, or else its logit.
fn weigh(routing: Routing, logits: &[f32], picks: &[usize], given: impl Fn(usize) -> f32, shares: &mut [f32]) {
    if logits.iter().any(|logit| logit.is_nan()) {
        return shares.fill(f32::NAN);
    }
    let relative = |logit: f32| (logit - logits[picks[0]]).exp();
    for (rank, (share, &expert)) in shares.iter_mut().zip(picks).enumerate() {
        *share = match routing {
            Routing::Softmax { .. } => relative(logits[expert]),
            Routing::Given { .. } => given(expert),
            Routing::SparseMixer => mixer_share(logits, logits[expert], &picks[..rank]),
            Routing::Sigmoid => sigmoid(given(expert)).max(1e-20),
        };
    }
    let total: f32 = match routing {
        Routing::Softmax { normalize: true } | Routing::Given { normalize: true } | Routing::Sigmoid => {
            shares.iter().sum()
        }
        Routing::Softmax { normalize: false } => logits.iter().map(|&logit| relative(logit)).sum(),
        Routing::Given { normalize: false } | Routing::SparseMixer => return,
    };
    shares.iter_mut().for_each(|share| *share /= total);
}

/// The softmax share of the logit `best` among those near it that are not `taken`.
fn mixer_share(logits: &[f32], best: f32, taken: &[usize]) -> f32 {
    let far = |logit: f32| best - logit > MIXER_MARGIN * logit.abs().max(best);
    let rivals = logits.iter().enumerate().filter(|&(expert, &logit)| !far(logit) && !taken.contains(&expert));
    rivals.map(|(_, logit)| (logit - best).exp()).sum::<f32>().recip()
}
