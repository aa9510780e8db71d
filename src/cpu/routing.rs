//! Chooses each token's experts, and groups the choices by expert.

use std::ops::Range;

use crate::error::Result;
use crate::float::Floats;
use crate::problem::{Moe, Routing};
use crate::quant::cpu::zeroed;

/// How far below a pick, relative to their size, the sparse mixer still counts other logits.
const MIXER_MARGIN: f32 = 0.02;

/// A slot is one token's choice of one expert. Slots are sorted by expert, then by token.
pub struct Routes {
    /// The experts that some token chose, in rising order.
    pub experts: Vec<usize>,
    /// The first slot of each of `experts`, then the number of slots.
    pub starts: Vec<usize>,
    /// By slot.
    pub tokens: Vec<u32>,
    /// By slot.
    pub shares: Vec<f32>,
    /// Slots per expert, chosen or not.
    pub mean_rows: usize,
}

impl Routes {
    pub fn new(problem: &Moe, tokens: usize, logits: Floats, given: Option<Floats>) -> Result<Self> {
        let &Moe { experts, top_k, routing, .. } = problem;
        let slots = tokens * top_k;
        let (mut picks, mut shares, mut row) = (zeroed(slots)?, zeroed(slots)?, zeroed(experts)?);
        for (token, (picks, shares)) in picks.chunks_exact_mut(top_k).zip(shares.chunks_exact_mut(top_k)).enumerate() {
            logits.read(token * experts, &mut row);
            pick(&row, picks);
            let given = |expert| given.map_or(f32::NAN, |given| given.get(token * experts + expert));
            weigh(routing, &row, picks, given, shares);
        }
        Self::group(problem, &picks, &shares)
    }

    /// A counting sort of the picks.
    fn group(problem: &Moe, picks: &[usize], shares: &[f32]) -> Result<Self> {
        let mut next = zeroed::<usize>(problem.experts)?;
        picks.iter().for_each(|&expert| next[expert] += 1);
        let mut experts = zeroed(problem.experts)?;
        experts.clear();
        experts.extend((0..problem.experts).filter(|&expert| next[expert] > 0));
        let mut starts = zeroed(experts.len() + 1)?;
        for (job, &expert) in experts.iter().enumerate() {
            starts[job + 1] = starts[job] + std::mem::replace(&mut next[expert], starts[job]);
        }
        let mean_rows = picks.len() / problem.experts;
        let mut routes =
            Self { experts, starts, tokens: zeroed(picks.len())?, shares: zeroed(picks.len())?, mean_rows };
        for (index, (&expert, &share)) in picks.iter().zip(shares).enumerate() {
            (routes.tokens[next[expert]], routes.shares[next[expert]]) = ((index / problem.top_k) as u32, share);
            next[expert] += 1;
        }
        Ok(routes)
    }

    /// The slots of `experts[job]`.
    pub fn slots(&self, job: usize) -> Range<usize> {
        self.starts[job]..self.starts[job + 1]
    }

    /// The most slots that one expert has.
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

pub fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}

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
        };
    }
    let total: f32 = match routing {
        Routing::Softmax { normalize: true } | Routing::Given { normalize: true } => shares.iter().sum(),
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
