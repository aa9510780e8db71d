//! Turns stored weights into floats, exactly, and without their scales.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::cast;

use super::read;
use crate::cpu::convert::load;
use crate::cpu::isa::Vectors;
use crate::float::Float;
use crate::quant::cpu::{Coding, LINE, PANEL, Panel, RUN, Shape, Storage, depth_at};

// The kinds of weights, as const parameters.
/// Codes of 2 or 4 bits without zero points.
pub const SYMMETRIC: u8 = 0;
/// Integer codes whose zero points, if any, are integers.
pub const WHOLE_ZEROS: u8 = 1;
pub const FLOAT_ZEROS: u8 = 2;
pub const E2M1: u8 = 3;
pub const F32: u8 = 4;
pub const F16: u8 = 5;
pub const BF16: u8 = 6;

/// Depths decoded at a time: the smallest block.
pub const STEP: usize = 16;
/// The most depths in a span. Adding up short sums loses less than keeping one long one.
pub const SPAN: usize = 256;

/// An integer code takes at most two instructions a vector: a shift and a table, or the following.
///
/// With a word's upper half set to the exponent 158, one mask picks both a code and the exponent under which that
/// code's lowest bit is worth 1. Subtracting that power of two plus the zero point leaves the weight.
#[derive(Clone, Copy)]
pub struct Decoder<V: Vectors, const BITS: usize, const KIND: u8> {
    pub v: V,
    exponent: i32,
    /// By the code's place in a half word, in nibbles.
    masks: [i32; 4],
    group_shift: u32,
    coding: Option<Coding>,
}

/// What to subtract from a group's codes.
pub struct Offsets<V: Vectors> {
    by_place: [V::Floats; 4],
    /// Float zero points, which the powers of two would round.
    afterwards: V::Floats,
}

impl<V: Vectors, const BITS: usize, const KIND: u8> Decoder<V, BITS, KIND> {
    pub const STEP_BYTES: usize = STEP * PANEL * BITS / 8;

    pub fn new(v: V, shape: &Shape) -> Self {
        let mask = |place: usize| power(place).to_bits() | ((1 << BITS.min(8)) - 1) << (4 * place);
        // Seen as constants, the masks would be split into twice as many instructions. As whole vectors, they
        // would take twice as many of AVX2's registers.
        let (exponent, masks) = black_box((158 << 23, [0, 1, 2, 3].map(|at| mask(at).cast_signed())));
        let coding = if let Storage::Codes(coding) = shape.storage { Some(coding) } else { None };
        Self { v, exponent, masks, group_shift: shape.group_shift, coding }
    }

    /// Itself if each group is one run, with that as a constant: inlined code then needs no loop within a span.
    #[inline(always)]
    pub fn of_single_runs(self) -> Option<Self> {
        (self.group_shift == RUN.ilog2()).then_some(Self { group_shift: RUN.ilog2(), ..self })
    }

    /// The steps of `runs`, counted from the first, in spans that lie within one group.
    #[inline(always)]
    pub fn spans(&self, runs: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<V, BITS, KIND> {
        let (shift, first, steps) = (self.group_shift - STEP.ilog2(), runs.start * RUN / STEP, runs.len() * RUN / STEP);
        let (span, mut next) = ((1 << shift).min(SPAN / STEP), 0);
        std::iter::from_fn(move || {
            let step = next;
            next = if span <= RUN / STEP { step + span } else { steps.min(step + span) };
            (step < steps).then(|| ((first + step) >> shift, step..next))
        })
    }

    #[inline(always)]
    pub fn offsets(&self, panel: &Panel, group: usize) -> Offsets<V> {
        let (v, none) = (self.v, self.v.splat(0.0));
        let (whole, afterwards) = match KIND {
            SYMMETRIC => (v.splat((1u32 << (BITS - 1)) as f32), none),
            WHOLE_ZEROS => (read::zeros(v, self.coding(), panel, group), none),
            FLOAT_ZEROS => (none, read::zeros(v, self.coding(), panel, group)),
            _ => (none, none),
        };
        let mut by_place = [whole; 4];
        for (place, offset) in by_place.iter_mut().enumerate() {
            *offset = v.add(whole, v.splat(power(place)));
        }
        Offsets { by_place, afterwards }
    }

    #[inline(always)]
    pub fn scales(&self, panel: &Panel, group: usize) -> V::Floats {
        if KIND < F32 { read::scales(self.v, KIND == E2M1, self.coding(), panel, group) } else { self.v.splat(1.0) }
    }

    #[inline(always)]
    fn coding(&self) -> &Coding {
        self.coding.as_ref().expect("only floats have no coding")
    }

    /// Where the scales of `group` begin.
    #[inline(always)]
    pub fn scale_offset(&self, group: usize) -> usize {
        if KIND < F32 { group * PANEL * self.coding().scale_type.bytes() } else { 0 }
    }

    /// The depth within `step` of its `index`th stored weights, and those weights. E2M1 values come doubled.
    #[inline(always)]
    pub fn decode(&self, step: &[u8], offsets: &Offsets<V>, index: usize) -> (usize, V::Floats) {
        let v = self.v;
        if KIND >= F32 {
            let kind = [Float::F32, Float::F16, Float::Bf16][usize::from(KIND - F32)];
            return (index, load(v, kind, step, index));
        }
        let (line, bit) = (index * BITS / 32, index * BITS % 32);
        let (depth, words) = (depth_at(BITS, line, bit), cast::<[u8; LINE], V::Words>(step.as_chunks().0[line]));
        if KIND == E2M1 {
            return (depth, v.doubled_e2m1(v.shift_right(words, bit)));
        }
        let table = if bit % 4 == 0 { const { centred(BITS, 0) } } else { const { centred(BITS, 2) } };
        if KIND == SYMMETRIC
            && let Some(weights) = v.permute(table, v.shift_right(words, bit / 4 * 4))
        {
            return (depth, weights);
        }
        let (place, words) = (bit % 16 / 4, v.shift_right(words, bit / 16 * 16 + bit % 4));
        let (exponent, mask) = (v.splat_word(self.exponent), v.splat_word(self.masks[place]));
        let weights = v.sub(cast(v.and(v.join_halves(words, exponent), mask)), offsets.by_place[place]);
        (depth, if KIND == FLOAT_ZEROS { v.sub(weights, offsets.afterwards) } else { weights })
    }
}

/// For each nibble, the symmetric weight whose code starts at its `bit`.
const fn centred(bits: usize, bit: usize) -> [f32; 16] {
    let (mut table, mut nibble, midpoint) = ([0.0; 16], 0, 1i64 << (bits - 1));
    while nibble < 16 {
        table[nibble] = ((nibble as i64 >> bit) % (2 * midpoint) - midpoint) as f32;
        nibble += 1;
    }
    table
}

/// The float whose nibble at `place` counts in ones.
#[inline(always)]
fn power(place: usize) -> f32 {
    (1 << (23 - 4 * place)) as f32
}
