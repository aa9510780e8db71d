//! Products with f32 activations. Few rows decode weights in registers; many decode a slice once, into the L1 cache.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::cast;

use super::panel::{Block, Lanes, Line, Stream, add, add_product, each_slice, eight_times, floats, zeros};
use crate::cpu::rows::F32Run;
use crate::cpu::tile::Product;
use crate::float::Float;
use crate::quant::cpu::{PANEL, Panel, RUN, Shape};
use crate::quant::{Bits, Format, IntFormat};

// The kinds of weights, as const parameters.
const INT4: u8 = 0;
const INT4_ZEROS: u8 = 1;
const INT8: u8 = 2;
const F32: u8 = 3;
const F16: u8 = 4;
const BF16: u8 = 5;
const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::Bf16];

/// Depths decoded at a time, as many as [`eight_times`] unrolls.
const STEP: usize = 8;
/// Runs per decoded slice: 16 KiB of floats.
const SLICE_RUNS: usize = 8;
/// The most rows for which decoding in registers is faster.
const DIRECT_ROWS: usize = 12;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(product: &Product<F32Run>, sums: &mut [f32]) {
    match product.weights.shape.format {
        Format::Int(IntFormat { bits: Bits::Four, has_zeros: false, .. }) => multiply_as::<INT4>(product, sums),
        Format::Int(IntFormat { bits: Bits::Four, .. }) => multiply_as::<INT4_ZEROS>(product, sums),
        Format::Int(_) => multiply_as::<INT8>(product, sums),
        Format::Float(Float::F32) => multiply_as::<F32>(product, sums),
        Format::Float(Float::F16) => multiply_as::<F16>(product, sums),
        Format::Float(Float::Bf16) => multiply_as::<BF16>(product, sums),
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_as<const KIND: u8>(product: &Product<F32Run>, sums: &mut [f32]) {
    let decoder = &Decoder::<KIND>::new(&product.weights.shape);
    if product.rows.len() <= DIRECT_ROWS {
        return each_slice(product, sums, None, |mut slice| {
            let stream = &{ slice.stream };
            slice.each_block(4, |block| match block.rows.len() {
                1 => direct::<KIND, 1, 2>(decoder, stream, block),
                2 => direct::<KIND, 2, 2>(decoder, stream, block),
                3 => direct::<KIND, 3, 1>(decoder, stream, block),
                _ => direct::<KIND, 4, 1>(decoder, stream, block),
            });
        });
    }
    let mut buffer = [MaybeUninit::uninit(); SLICE_RUNS * RUN];
    each_slice(product, sums, Some(SLICE_RUNS), |mut slice| {
        let weights = decoder.expand(&slice.stream, &slice.runs, &mut buffer);
        slice.each_block(6, |block| match block.rows.len() {
            3 => expanded::<3>(weights, block),
            4 => expanded::<4>(weights, block),
            5 => expanded::<5>(weights, block),
            _ => expanded::<6>(weights, block),
        });
    });
}

/// Turns codes into `code - zero`, exactly, in two instructions a vector.
///
/// With a word's upper half set to the exponent 158, one mask picks both a code and the exponent under which that
/// code's lowest bit is worth 1. Subtracting that power of two plus the zero point leaves the weight.
struct Decoder<const KIND: u8> {
    exponent: __m256i,
    /// By the code's place in a half word, in nibbles.
    masks: [__m256i; 4],
    group_shift: u32,
    scale_type: Float,
}

/// What to subtract, by half of the panel and by place.
type Offsets = [[__m256; 4]; 2];

impl<const KIND: u8> Decoder<KIND> {
    const BITS: usize = [4, 4, 8, 32, 16, 16][KIND as usize];
    const STEP_BYTES: usize = STEP * PANEL * Self::BITS / 8;

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn new(shape: &Shape) -> Self {
        let code = if KIND == INT8 { 255 } else { 15 };
        let masks = std::array::from_fn(|place| _mm256_set1_epi32(power(place).to_bits() as i32 | code << (4 * place)));
        let (Format::Float(scale_type) | Format::Int(IntFormat { scale_type, .. })) = shape.format;
        // Seen as constants, the masks would be split into twice as many instructions.
        let (exponent, masks) = black_box((_mm256_set1_epi32(158 << 23), masks));
        Self { exponent, masks, group_shift: shape.group_shift, scale_type }
    }

    /// Visits the steps of `runs`, counted from the first, in spans that share their offsets and scales.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn spans(&self, runs: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<KIND> {
        let (shift, first, steps) = (self.group_shift, runs.start * RUN, runs.len() * RUN / STEP);
        let span = (1 << shift).min(SLICE_RUNS * RUN) / STEP;
        (0..steps).step_by(span).map(move |step| ((first + step * STEP) >> shift, step..steps.min(step + span)))
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn offsets(&self, panel: &Panel, group: usize) -> Offsets {
        let zeros = if KIND == INT4 { [_mm256_set1_epi32(8); 2] } else { zeros(panel, group, 128) };
        let mut offsets = [[_mm256_setzero_ps(); 4]; 2];
        for (offsets, zeros) in offsets.iter_mut().zip(zeros) {
            for (place, offset) in offsets.iter_mut().enumerate() {
                *offset = _mm256_add_ps(_mm256_cvtepi32_ps(zeros), _mm256_set1_ps(power(place)));
            }
        }
        offsets
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn scales(&self, stream: &Stream, group: usize) -> Lanes {
        if KIND >= F32 { [_mm256_set1_ps(1.0); 2] } else { stream.scales(self.scale_type, group) }
    }

    /// The depth within `step` of its `index`th stored weights, and those weights without their scale.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn decode(&self, step: &[u8], offsets: &Offsets, index: usize) -> (usize, Lanes) {
        let (depth, line, nibble) = match KIND {
            INT4 | INT4_ZEROS => (index / 2 + index % 2 * 4, 0, index),
            INT8 => (index, index / 4, index % 4 * 2),
            _ => return (index, floats(FLOATS[usize::from(KIND - F32)], step, index)),
        };
        let words: Line = cast::<[u8; 64], _>(step.as_chunks().0[line]);
        let weights = |half: usize| {
            let word = if nibble < 4 { words[half] } else { _mm256_srli_epi32::<16>(words[half]) };
            let code = _mm256_and_si256(_mm256_blend_epi16::<0xaa>(word, self.exponent), self.masks[nibble % 4]);
            _mm256_sub_ps(_mm256_castsi256_ps(code), offsets[half][nibble % 4])
        };
        (depth, [weights(0), weights(1)])
    }

    /// The scaled weights of `runs`, by depth.
    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn expand<'b>(&self, stream: &Stream, runs: &Range<usize>, buffer: &'b mut [MaybeUninit<Lanes>]) -> &'b [Lanes] {
        let panel = &stream.panel;
        for (group, steps) in self.spans(runs) {
            let (offsets, scales) = (self.offsets(panel, group), self.scales(stream, group));
            for step in steps {
                let offset = (runs.start * RUN / STEP + step) * Self::STEP_BYTES;
                let bytes = &panel.values[offset..][..Self::STEP_BYTES];
                stream.prefetch_values(offset, Self::STEP_BYTES);
                let out = &mut buffer[step * STEP..][..STEP];
                eight_times!(index => {
                    let (depth, weights) = self.decode(bytes, &offsets, index);
                    out[depth].write([_mm256_mul_ps(weights[0], scales[0]), _mm256_mul_ps(weights[1], scales[1])]);
                });
            }
        }
        // SAFETY: the spans cover every step of the runs, and each step wrote all its depths.
        unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast(), runs.len() * RUN) }
    }
}

/// The float whose nibble at `place` counts in ones.
fn power(place: usize) -> f32 {
    (1 << (23 - 4 * place)) as f32
}

/// Takes a whole panel. Each row has `CHAINS` sums, so that few rows do not wait on the latency of multiply-adds.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn direct<const KIND: u8, const ROWS: usize, const CHAINS: usize>(
    decoder: &Decoder<KIND>,
    stream: &Stream,
    block: Block<F32Run>,
) {
    let (panel, step_bytes) = (&stream.panel, Decoder::<KIND>::STEP_BYTES);
    assert_eq!(panel.values.len(), block.runs.len() * RUN / STEP * step_bytes);
    let x = block.x::<ROWS>();
    let (spans, totals) = (decoder.spans(&block.runs), block.sums::<ROWS>());
    for (group, steps) in spans {
        let offsets = decoder.offsets(panel, group);
        let mut sums = [[[_mm256_setzero_ps(); 2]; CHAINS]; ROWS];
        for step in steps {
            // SAFETY: the panel and each row of `x` hold all the steps of the block's runs.
            let bytes = unsafe { panel.values.get_unchecked(step * step_bytes..(step + 1) * step_bytes) };
            stream.prefetch_values(step * step_bytes, step_bytes);
            eight_times!(index => {
                // One row has the registers to take the two codes that share a mask and an offset together.
                let stored = if ROWS == 1 { index / 2 + index % 2 * 4 } else { index };
                let (depth, weights) = decoder.decode(bytes, &offsets, stored);
                for row in 0..ROWS {
                    // SAFETY: as above.
                    let x = _mm256_set1_ps(unsafe { *x[row].as_flattened().get_unchecked(step * STEP + depth) });
                    let sum = &mut sums[row][index % CHAINS];
                    *sum = add_product(*sum, weights, [x; 2]);
                }
            });
        }
        let scales = decoder.scales(stream, group);
        for row in 0..ROWS {
            let sum = sums[row][1..].iter().fold(sums[row][0], |sum, &chain| add(sum, chain));
            *totals[row] = cast(add_product(cast(*totals[row]), sum, scales));
        }
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn expanded<const ROWS: usize>(weights: &[Lanes], block: Block<F32Run>) {
    let x = block.x::<ROWS>();
    assert_eq!(weights.len(), x[0].len() * RUN);
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    for (step, weights) in weights.as_chunks::<4>().0.iter().enumerate() {
        for (depth, &weights) in (4 * step..).zip(weights) {
            for row in 0..ROWS {
                // SAFETY: every row is as long as the weights.
                let x = unsafe { *x[row].as_flattened().get_unchecked(depth) };
                sums[row] = add_product(sums[row], weights, [_mm256_set1_ps(x); 2]);
            }
        }
    }
    for (total, sum) in block.sums::<ROWS>().into_iter().zip(sums) {
        *total = cast(add(cast(*total), sum));
    }
}
