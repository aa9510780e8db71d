//! Sigmoid routing by groups.

use crate::backend::{Threads, abi, float_of_code};
use crate::cpu::activation::sigmoid;
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::routing::pick;
use crate::cpu::schedule::{self, Grid};
use crate::cpu::variant::Variant;
use crate::error::Result;
use crate::float::{Float, Floats};
use crate::quant::zeroed;

/// One expert takes about as long as this many multiply-adds.
const EXPERT_COST: usize = 100;

/// One thread's.
struct Buffers {
    /// A row's logits, and then its results.
    row: Vec<f32>,
    scores: Vec<f32>,
    /// The experts of the best groups, in rising order.
    candidates: Vec<usize>,
    /// Of the groups, and then of the candidates.
    ranked: Vec<f32>,
    picks: Vec<usize>,
}

pub unsafe fn run(router: &abi::GroupRouter, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (float, rows, experts) = (float_of_code(router.type_), router.rows as usize, router.experts as usize);
    let row_bytes = experts * float.bytes();
    let buffers = || {
        let (row, scores, ranked) = (zeroed(experts)?, zeroed(experts)?, zeroed(experts)?);
        Ok(Buffers { row, scores, candidates: zeroed(experts)?, ranked, picks: zeroed(experts)? })
    };
    schedule::run(threads, Grid::of_units(rows, rows * experts * EXPERT_COST), buffers, |buffers, _, rows| {
        for at in rows.map(|row| row * row_bytes) {
            // SAFETY: the caller's promise, and each row is one thread's.
            unsafe {
                Floats { kind: float, bytes: bytes(router.logits.at(at), row_bytes) }.read(0, &mut buffers.row);
                Floats { kind: Float::F32, bytes: bytes(router.biases, experts * 4) }.read(0, &mut buffers.scores);
                route(router, buffers);
                variant.narrow(float, &buffers.row, bytes_mut(router.output.at(at), row_bytes));
            }
        }
    })
}

/// The scores come in as the biases.
fn route(router: &abi::GroupRouter, Buffers { row, scores, candidates, ranked, picks }: &mut Buffers) {
    let [groups, group_top_k, top_groups, top_k] =
        [router.groups, router.group_top_k, router.top_groups, router.top_k].map(|count| count as usize);
    for (value, score) in row.iter_mut().zip(&mut *scores) {
        *value = sigmoid(*value);
        *score += *value;
    }
    if scores.iter().any(|score| score.is_nan()) {
        return row.fill(f32::NAN);
    }
    let size = row.len() / groups;
    for (total, group) in ranked.iter_mut().zip(scores.chunks(size)) {
        pick(group, &mut picks[..group_top_k]);
        *total = picks[..group_top_k].iter().map(|&expert| group[expert]).sum::<f32>().max(f32::NEG_INFINITY);
    }
    pick(&ranked[..groups], &mut picks[..top_groups]);
    picks[..top_groups].sort_unstable();
    candidates.clear();
    candidates.extend(picks[..top_groups].iter().flat_map(|group| group * size..(group + 1) * size));
    ranked.iter_mut().zip(&*candidates).for_each(|(score, &expert)| *score = scores[expert]);
    pick(&ranked[..candidates.len()], &mut picks[..top_k]);

    scores.fill(router.sentinel);
    picks[..top_k].iter().map(|&pick| candidates[pick]).for_each(|expert| scores[expert] = row[expert].max(1e-20).ln());
    std::mem::swap(row, scores);
}
