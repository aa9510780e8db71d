//! Sampling without a sort, by the race that `nibble_sampling.h` defines.
//!
//! If the race's winner is outside a limit, so is every token that ranks after it, and the race is decided among those
//! before it. Such a pass reads only the chunks whose best token is one of them.

use std::f32::consts::LOG2_E;
use std::ptr;

use bytemuck::cast;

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
const TOKEN_MASK: u64 = (1 << abi::TOKEN_BITS) - 1;

/// One thread's.
struct Buffers {
    /// Padded to whole chunks with -infinity.
    scores: Vec<f32>,
    /// Of each chunk.
    bests: Vec<f32>,
}

pub unsafe fn run(sample: &abi::Sample, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (rows, vocabulary) = (sample.rows as usize, sample.vocabulary as usize);
    let chunks = vocabulary.div_ceil(CHUNK);
    let buffers = || Ok(Buffers { scores: zeroed(chunks * CHUNK)?, bests: zeroed(chunks)? });
    schedule::run(threads, Grid::of_units(rows, rows * vocabulary * ELEMENT_COST), buffers, |buffers, _, rows| {
        with_lanes!(variant, v => for row in rows {
            // SAFETY: the caller's promise, and each row is one thread's.
            unsafe { run_row(v, sample, row, buffers) };
        });
    })
}

/// # Safety
/// `array` has that element, which no other thread touches, and any bits are a `T`.
#[inline(always)]
unsafe fn element<T>(array: Pointer, index: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(array.at(index * size_of::<T>()).0)
}

#[inline(always)]
unsafe fn run_row<V: Lanes>(v: V, sample: &abi::Sample, row: usize, buffers: &mut Buffers) {
    let (kind, vocabulary) = (float_of_code(sample.type_), sample.vocabulary as usize);
    let adjusted = if sample.adjustments == Pointer::NULL { 0 } else { vocabulary * size_of::<abi::Adjustment>() };
    // SAFETY: the caller's promise.
    let (logits, settings, cursor, draw, adjustments) = unsafe {
        (
            Floats { kind, bytes: bytes(sample.logits.at(row * vocabulary * kind.bytes()), vocabulary * kind.bytes()) },
            element::<abi::Settings>(sample.settings, row).read(),
            &mut *element::<abi::Cursor>(sample.cursors, row),
            &mut *element::<abi::Draw>(sample.draws, row),
            bytes_mut(sample.adjustments.at(row * adjusted), adjusted).as_chunks_mut::<8>().0,
        )
    };
    draw.token = -1;
    widen(v, kind, logits.bytes, &mut buffers.scores);
    buffers.scores[vocabulary..].fill(f32::NEG_INFINITY);
    let Some(best_logit) = buffers.find_bests(v, vocabulary) else { return };
    let log_total = buffers.total_weight(v, best_logit).ln();
    let alternatives = buffers.best_tokens(settings.alternatives.clamp(0, abi::MAX_ALTERNATIVES) as usize);
    let mut best = best_logit;
    if adjusted > 0 {
        adjust(&settings, adjustments, &mut buffers.scores);
        let Some(best_score) = buffers.find_bests(v, vocabulary) else { return };
        best = best_score;
    }
    let token = match usize::try_from(settings.given) {
        Ok(given) if given < vocabulary => given,
        _ if settings.temperature > 0.0 => Race::new(buffers, &settings, cursor.length, best).draw(v, vocabulary),
        _ => buffers.best_tokens(1)[0],
    };
    let logprob = |token: usize| logits.get(token) - best_logit - log_total;
    (draw.token, draw.logprob) = (token as i32, logprob(token));
    for (rank, &alternative) in alternatives.iter().enumerate() {
        (draw.alternatives[rank], draw.logprobs[rank]) = (alternative as i32, logprob(alternative));
    }
    cursor.token = token as i32;
    cursor.last_position = cursor.last_position.wrapping_add(1);
    cursor.length = cursor.length.wrapping_add(1);
    if let Some(adjustment) = adjustments.get_mut(token) {
        let [bias, occurrences]: [i32; 2] = cast(*adjustment);
        *adjustment = cast([bias, occurrences.wrapping_add(2)]);
    }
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
    /// Gives the best of all, unless a score is not finite.
    #[inline(always)]
    fn find_bests<V: Lanes>(&mut self, v: V, vocabulary: usize) -> Option<f32> {
        for (best, chunk) in self.bests.iter_mut().zip(self.scores.as_chunks::<CHUNK>().0) {
            let mut largest = v.splat(f32::NEG_INFINITY);
            for &vector in chunk.as_chunks::<LANES>().0 {
                largest = v.larger(largest, cast(vector));
            }
            *best = v.largest(largest);
        }
        let widest = self.scores[..vocabulary].iter().fold(0, |widest, score| score.abs().to_bits().max(widest));
        f32::from_bits(widest).is_finite().then(|| self.bests.iter().copied().fold(f32::MIN, f32::max))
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

/// Tokens rank as their keys do.
#[inline(always)]
fn key_of(score: f32, token: usize) -> u64 {
    let bits = (score + 0.0).to_bits();
    u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }) << abi::TOKEN_BITS | (TOKEN_MASK - token as u64)
}

/// The score and the token of a key.
#[inline(always)]
fn parts_of(key: u64) -> (f32, u32) {
    let bits = (key >> abi::TOKEN_BITS) as u32;
    (f32::from_bits(if bits >> 31 == 1 { bits ^ 1 << 31 } else { !bits }), (TOKEN_MASK - (key & TOKEN_MASK)) as u32)
}

#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

/// Of some of the tokens.
struct Tally {
    count: usize,
    weight: f32,
    winner: Option<usize>,
}

struct Race<'a> {
    buffers: &'a Buffers,
    settings: &'a abi::Settings,
    salt: [u32; 2],
    best: f32,
    /// Turns a score's distance from the best into an exponent of 2.
    sharpness: f32,
}

impl<'a> Race<'a> {
    /// Every real token ranks before this key, and no padding does.
    const LAST: u64 = (!f32::NEG_INFINITY.to_bits() as u64) << abi::TOKEN_BITS | TOKEN_MASK;

    fn new(buffers: &'a Buffers, settings: &'a abi::Settings, length: i32, best: f32) -> Self {
        let ([low, high], length) = (settings.seed, length.cast_unsigned());
        let first = mix(low.wrapping_add(mix(length ^ mix(high))));
        let salt = [first, mix(high.wrapping_add(mix(first ^ length)))];
        Self { buffers, settings, salt, best, sharpness: settings.temperature.recip().min(1e30) * LOG2_E }
    }

    #[inline(always)]
    fn draw<V: Lanes>(&self, v: V, vocabulary: usize) -> usize {
        let abi::Settings { top_k, top_p, min_p, .. } = *self.settings;
        let top_k = usize::try_from(top_k).ok().filter(|top_k| (1..vocabulary).contains(top_k));
        let all = self.tally_before(v, Self::LAST);
        let mut token = all.winner.unwrap_or(0);
        if top_k.is_none() && top_p >= 1.0 && min_p <= 0.0 {
            return token;
        }
        loop {
            let score = self.buffers.scores[token];
            let (key, own) = (key_of(score, token), ((score - self.best) * self.sharpness).exp2());
            let before = self.tally_before(v, key);
            // What the top k must weigh for the token to stay.
            let needed = if top_p < 1.0 { before.weight / top_p } else { 0.0 };
            let mut stays = own >= min_p && all.weight > needed && top_k.is_none_or(|top_k| before.count < top_k);
            if let Some(top_k) = top_k.filter(|_| stays && before.count > 0 && before.weight + own <= needed) {
                stays = self.top_k_outweigh(v, top_k, needed, key);
            }
            match before.winner {
                Some(winner) if !stays => token = winner,
                _ => return token,
            }
        }
    }

    /// Whether the top k, which reach past `inside`, weigh more than `weight`. The search for their end stops as soon as
    /// that is clear.
    #[inline(always)]
    fn top_k_outweigh<V: Lanes>(&self, v: V, top_k: usize, weight: f32, inside: u64) -> bool {
        let (mut low, mut high) = (Self::LAST, inside);
        while high - low > 1 {
            let bar = low.midpoint(high);
            let (score, _) = parts_of(bar);
            if self.buffers.bests.iter().filter(|&&best| best > score).count() > top_k {
                low = bar;
                continue;
            }
            let before = self.tally_before(v, bar);
            if before.count <= top_k && before.weight > weight {
                return true;
            }
            if before.count >= top_k && before.weight <= weight {
                return false;
            }
            *(if before.count < top_k { &mut high } else { &mut low }) = bar;
        }
        true
    }

    /// A function of its own for each instruction set, since it has three callers.
    #[inline(always)]
    fn tally_before<V: Lanes>(&self, v: V, bar: u64) -> Tally {
        v.enter(
            #[inline(always)]
            || {
                let (bar_score, bar_token) = parts_of(bar);
                let (mut count, mut total, mut winner, mut speed) = (0, v.splat(0.0), None, 0.0);
                let chunks = self.buffers.scores.as_chunks::<CHUNK>().0.iter().enumerate();
                for (chunk, scores) in chunks.filter(|&(chunk, _)| self.buffers.bests[chunk] >= bar_score) {
                    let first = (chunk * CHUNK) as u32;
                    let mut weights = [0.0; CHUNK];
                    for (to, &from) in weights.as_chunks_mut::<LANES>().0.iter_mut().zip(scores.as_chunks::<LANES>().0)
                    {
                        let exponent = v.mul(v.sub(cast(from), v.splat(self.best)), v.splat(self.sharpness));
                        *to = cast(exp2(v, exponent, PRECISE));
                    }
                    let (mut members, mut rivals) = (0_u32, 0_u32);
                    for (index, (weight, &score)) in weights.iter_mut().zip(scores).enumerate() {
                        let token = first + index as u32;
                        let is_before = (score > bar_score) | ((score == bar_score) & (token < bar_token));
                        *weight = if is_before { *weight } else { 0.0 };
                        members += u32::from(is_before);
                        // A time is at least u over the weight, so few tokens need their logarithm.
                        rivals += u32::from(*weight > speed * self.uniform(token));
                    }
                    count += members as usize;
                    for &vector in weights.as_chunks::<LANES>().0 {
                        total = v.add(total, cast(vector));
                    }
                    for (token, &weight) in (first..).zip(&weights).take(if rivals > 0 { CHUNK } else { 0 }) {
                        let u = self.uniform(token);
                        if weight > speed * u && weight / -(-u).ln_1p() > speed {
                            (winner, speed) = (Some(token as usize), weight / -(-u).ln_1p());
                        }
                    }
                }
                Tally { count, weight: v.total(total), winner }
            },
        )
    }

    #[inline(always)]
    fn uniform(&self, token: u32) -> f32 {
        let bits = mix(mix(token ^ self.salt[0]).wrapping_add(self.salt[1]));
        ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON / 2.0)
    }
}
