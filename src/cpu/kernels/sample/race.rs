//! Sampling without a sort, by the race that `nibble_sampling.h` defines.
//!
//! If the race's winner is outside a limit, so is every token that ranks after it, and the race is decided among those
//! before it. Such a pass reads only the chunks whose best token is one of them.

use std::f32::consts::LOG2_E;

use bytemuck::cast;

use super::{Buffers, CHUNK, PRECISE, exp2};
use crate::backend::abi;
use crate::cpu::isa::{LANES, Lanes};

const TOKEN_MASK: u64 = (1 << abi::TOKEN_BITS) - 1;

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
    let bits = if bits >> 31 == 1 { bits ^ 1 << 31 } else { !bits };
    // No token has the key of -0, and every zero ranks before it.
    let token = if bits == 1 << 31 { u32::MAX } else { (TOKEN_MASK - (key & TOKEN_MASK)) as u32 };
    (f32::from_bits(bits), token)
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

pub(super) struct Race<'a> {
    buffers: &'a Buffers,
    settings: &'a abi::Settings,
    salt: [u32; 2],
    best: f32,
    /// Turns a score's distance from the best into an exponent of 2.
    sharpness: f32,
}

impl<'a> Race<'a> {
    /// Every real token ranks before this key, and no padding or masked token does.
    const LAST: u64 = (!f32::NEG_INFINITY.to_bits() as u64) << abi::TOKEN_BITS | TOKEN_MASK;

    pub fn new(buffers: &'a Buffers, settings: &'a abi::Settings, position: i32, best: f32) -> Self {
        let ([low, high], position) = (settings.seed, position.cast_unsigned());
        let first = mix(low.wrapping_add(mix(position ^ mix(high))));
        let salt = [first, mix(high.wrapping_add(mix(first ^ position)))];
        Self { buffers, settings, salt, best, sharpness: settings.temperature.recip().clamp(1e-30, 1e30) * LOG2_E }
    }

    #[inline(always)]
    pub fn draw<V: Lanes>(&self, v: V, vocabulary: usize) -> Option<usize> {
        let abi::Settings { top_k, top_p, min_p, .. } = *self.settings;
        let top_k = usize::try_from(top_k).ok().filter(|top_k| (1..vocabulary).contains(top_k));
        let all = self.tally_before(v, Self::LAST);
        let mut token = all.winner?;
        if top_k.is_none() && top_p >= 1.0 && min_p <= 0.0 {
            return Some(token);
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
                _ => return Some(token),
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
