//! Turns the logits of each ask into scores, and reports the token that is drawn from them.

mod race;

use std::f32::consts::LOG2_E;
use std::ptr;

use bytemuck::cast;

use race::Race;

use super::attention::{PRECISE, exp2};
use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::convert::widen;
use crate::cpu::isa::{LANES, Lanes};
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::Floats;
use crate::quant::zeroed;

const CHUNK: usize = 8 * LANES;

/// One thread's.
struct Buffers {
    /// Padded to whole chunks with -infinity.
    scores: Vec<f32>,
    /// Of each chunk.
    bests: Vec<f32>,
}

pub unsafe fn run(sample: &abi::Sample, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (count, vocabulary) = (sample.count as usize, sample.vocabulary as usize);
    let chunks = vocabulary.div_ceil(CHUNK);
    let buffers = || Ok(Buffers { scores: zeroed(chunks * CHUNK)?, bests: zeroed(chunks)? });
    let grid = Grid::of_units(count, count * vocabulary * ELEMENT_COST);
    schedule::run(threads, grid, buffers, |buffers, _, asks| {
        with_lanes!(variant, v => for index in asks {
            // SAFETY: the caller's promise, and each ask is one thread's.
            unsafe {
                let draw = &mut *element::<abi::Draw>(sample.draws, index);
                draw.token = answer(v, sample, &element::<abi::Ask>(sample.asks, index).read(), draw, buffers).unwrap_or(-1);
            }
        });
    })
}

/// # Safety
/// `array` has that element, which no other thread touches, and any bits are a `T`.
#[inline(always)]
unsafe fn element<T>(array: Pointer, index: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(array.at(index * size_of::<T>()).0)
}

fn within(index: i32, count: i32) -> Option<usize> {
    (0..count).contains(&index).then_some(index as usize)
}

/// Gives the token, and writes all else that goes with it.
#[inline(always)]
unsafe fn answer<V: Lanes>(
    v: V,
    sample: &abi::Sample,
    ask: &abi::Ask,
    draw: &mut abi::Draw,
    buffers: &mut Buffers,
) -> Option<i32> {
    let (kind, vocabulary, settings) = (float_of_code(sample.type_), sample.vocabulary as usize, &ask.settings);
    let (row, row_bytes) = (within(ask.row, sample.rows)?, vocabulary * kind.bytes());
    // SAFETY: the caller's promise.
    let logits = Floats { kind, bytes: unsafe { bytes(sample.logits.at(row * row_bytes), row_bytes) } };
    widen(v, kind, logits.bytes, &mut buffers.scores);
    buffers.scores[vocabulary..].fill(f32::NEG_INFINITY);
    buffers.require_finite(vocabulary)?;
    let best_logit = buffers.find_bests(v)?;
    let log_total = buffers.total_weight(v, best_logit).ln();
    let alternatives = buffers.best_tokens(settings.alternatives.clamp(0, abi::MAX_ALTERNATIVES) as usize);
    let token = match ask.given {
        0.. => within(ask.given, sample.vocabulary)?,
        // SAFETY: the caller's promise.
        _ => unsafe { choose(v, sample, ask, best_logit, buffers) }?,
    };
    let logprob = |token: usize| logits.get(token) - best_logit - log_total;
    draw.logprob = logprob(token);
    for (rank, &alternative) in alternatives.iter().enumerate() {
        (draw.alternatives[rank], draw.logprobs[rank]) = (alternative as i32, logprob(alternative));
    }
    if let Some(destination) = within(ask.destination, sample.destinations) {
        // SAFETY: the caller's promise.
        unsafe { element::<i32>(sample.tokens, destination).write(token as i32) };
    }
    Some(token as i32)
}

/// Turns the logits in `buffers` into scores, draws a token, and counts it.
#[inline(always)]
unsafe fn choose<V: Lanes>(
    v: V,
    sample: &abi::Sample,
    ask: &abi::Ask,
    best_logit: f32,
    buffers: &mut Buffers,
) -> Option<usize> {
    let (vocabulary, settings) = (sample.vocabulary as usize, &ask.settings);
    let (adjustment_bytes, mask_bytes) = (vocabulary * size_of::<abi::Adjustment>(), vocabulary.div_ceil(32) * 4);
    // SAFETY: the caller's promise.
    let (adjustments, mask) = unsafe {
        (
            within(settings.adjustments, sample.adjustment_rows).map(|row| {
                bytes_mut(sample.adjustments.at(row * adjustment_bytes), adjustment_bytes).as_chunks_mut().0
            }),
            within(ask.mask, sample.mask_rows).map(|row| bytes(sample.masks.at(row * mask_bytes), mask_bytes)),
        )
    };
    if let Some(adjustments) = &adjustments {
        adjust(settings, adjustments, &mut buffers.scores);
        buffers.require_finite(vocabulary)?;
    }
    for (scores, &bits) in buffers.scores.as_chunks_mut::<32>().0.iter_mut().zip(mask.unwrap_or_default().as_chunks().0)
    {
        for (bit, score) in scores.iter_mut().enumerate() {
            *score = if u32::from_le_bytes(bits) & 1 << bit == 0 { f32::NEG_INFINITY } else { *score };
        }
    }
    let best = if adjustments.is_some() || mask.is_some() { buffers.find_bests(v)? } else { best_logit };
    let token = if settings.temperature > 0.0 {
        Race::new(buffers, settings, ask.position, best).draw(v, vocabulary)?
    } else {
        buffers.best_tokens(1)[0]
    };
    if let Some(adjustments) = adjustments {
        let [bias, occurrences]: [i32; 2] = cast(adjustments[token]);
        adjustments[token] = cast([bias, occurrences.wrapping_add(2)]);
    }
    Some(token)
}

#[inline(always)]
fn adjust(settings: &abi::Settings, adjustments: &[[u8; 8]], scores: &mut [f32]) {
    for (score, &adjustment) in scores.iter_mut().zip(adjustments) {
        let [bias, occurrences]: [i32; 2] = cast(adjustment);
        let biased = *score + f32::from_bits(bias.cast_unsigned());
        let penalty = if occurrences == 0 { 1.0 } else { settings.repetition_penalty };
        let repeated = if biased < 0.0 { biased * penalty } else { biased / penalty };
        let drawn = repeated - settings.presence_penalty - settings.frequency_penalty * (occurrences / 2) as f32;
        *score = if occurrences > 1 { drawn } else { repeated };
    }
}

impl Buffers {
    #[inline(always)]
    fn require_finite(&self, vocabulary: usize) -> Option<()> {
        let widest = self.scores[..vocabulary].iter().fold(0, |widest, score| score.abs().to_bits().max(widest));
        f32::from_bits(widest).is_finite().then_some(())
    }

    /// Gives the best of all, if any token is allowed.
    #[inline(always)]
    fn find_bests<V: Lanes>(&mut self, v: V) -> Option<f32> {
        for (best, chunk) in self.bests.iter_mut().zip(self.scores.as_chunks::<CHUNK>().0) {
            let mut largest = v.splat(f32::NEG_INFINITY);
            for &vector in chunk.as_chunks::<LANES>().0 {
                largest = v.larger(largest, cast(vector));
            }
            *best = v.largest(largest);
        }
        self.bests.iter().copied().reduce(f32::max).filter(|best| best.is_finite())
    }

    #[inline(always)]
    fn total_weight<V: Lanes>(&self, v: V, best: f32) -> f32 {
        let mut total = v.splat(0.0);
        for &vector in self.scores.as_chunks::<LANES>().0 {
            total = v.add(total, exp2(v, v.mul(v.sub(cast(vector), v.splat(best)), v.splat(LOG2_E)), PRECISE));
        }
        v.total(total)
    }

    /// In order. There are fewer if the vocabulary is smaller.
    fn best_tokens(&self, count: usize) -> Vec<usize> {
        let mut tokens: Vec<usize> = Vec::with_capacity(count + 1);
        let mut bar = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
        for (chunk, &best) in self.bests.iter().enumerate() {
            if best <= bar {
                continue;
            }
            for token in chunk * CHUNK..(chunk + 1) * CHUNK {
                let score = self.scores[token];
                if score > bar {
                    tokens.insert(tokens.partition_point(|&other| self.scores[other] >= score), token);
                    tokens.truncate(count);
                    bar = tokens.get(count - 1).map_or(bar, |&last| self.scores[last]);
                }
            }
        }
        tokens
    }
}
