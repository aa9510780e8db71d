//! Products with int8 activations. Each run's dot products are exact integers, which are then scaled in f32.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use bytemuck::cast;

use super::panel::{Block, Line, Slice, Stream, add_product, each_slice, eight_times, zeros};
use crate::cpu::rows::{F32Run, Int8Run};
use crate::cpu::tile::Product;
use crate::quant::cpu::RUN;
use crate::quant::{Bits, Format, IntFormat};

// How the codes are stored, as const parameters.
const NIBBLES: u8 = 0;
/// 4-bit codes in the layout of 8-bit ones.
const SPREAD: u8 = 1;
const BYTES: u8 = 2;

// Where zero points come from, as const parameters.
/// All are 8, and a block is at least a run.
const MIDPOINT: u8 = 0;
const PER_RUN: u8 = 1;
/// Blocks of 16.
const PER_HALF: u8 = 2;

/// Depths in a word of activations.
const QUAD: usize = 4;
/// Runs per spread slice: 16 KiB.
const SLICE_RUNS: usize = 32;
/// The most rows for which splitting nibbles in registers is faster.
const DIRECT_ROWS: usize = 16;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn quantize(values: &F32Run) -> Int8Run {
    Int8Run::new(values)
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(product: &Product<Int8Run>, sums: &mut [f32]) {
    let Format::Int(int) = product.weights.shape.format else { panic!("int8 activations need quantized weights") };
    match (int.bits, int.block == Some(RUN / 2), int.has_zeros) {
        (Bits::Four, false, false) => multiply_nibbles::<MIDPOINT>(product, sums, int),
        (Bits::Four, false, true) => multiply_nibbles::<PER_RUN>(product, sums, int),
        (Bits::Four, true, _) => multiply_nibbles::<PER_HALF>(product, sums, int),
        (Bits::Eight, false, _) => multiply_stored::<BYTES, PER_RUN>(product, sums, int),
        (Bits::Eight, true, _) => multiply_stored::<BYTES, PER_HALF>(product, sums, int),
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_nibbles<const ZEROS: u8>(product: &Product<Int8Run>, sums: &mut [f32], int: IntFormat) {
    if product.rows.len() <= DIRECT_ROWS {
        return multiply_stored::<NIBBLES, ZEROS>(product, sums, int);
    }
    let mut buffer = [MaybeUninit::uninit(); SLICE_RUNS * RUN / QUAD];
    each_slice(product, sums, Some(SLICE_RUNS), |slice| {
        let lines = spread(&slice, &mut buffer);
        multiply_slice::<SPREAD, ZEROS>(slice, lines, int);
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_stored<const CODES: u8, const ZEROS: u8>(product: &Product<Int8Run>, sums: &mut [f32], int: IntFormat) {
    each_slice(product, sums, None, |slice| {
        let lines = bytemuck::cast_slice(slice.stream.panel.values);
        multiply_slice::<CODES, ZEROS>(slice, lines, int);
    });
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_slice<const CODES: u8, const ZEROS: u8>(mut slice: Slice<Int8Run>, lines: &[Line], int: IntFormat) {
    let stream = &{ slice.stream };
    slice.each_block(4, |block| match block.rows.len() {
        1 => kernel::<CODES, ZEROS, 1>(lines, stream, int, block),
        2 => kernel::<CODES, ZEROS, 2>(lines, stream, int, block),
        3 => kernel::<CODES, ZEROS, 3>(lines, stream, int, block),
        _ => kernel::<CODES, ZEROS, 4>(lines, stream, int, block),
    });
}

/// The low or the high nibbles of a line, as bytes.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn nibbles(line: Line, high: bool) -> Line {
    let half = |word| _mm256_and_si256(if high { _mm256_srli_epi16::<4>(word) } else { word }, _mm256_set1_epi8(15));
    [half(line[0]), half(line[1])]
}

/// The slice's codes, a byte each.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn spread<'b>(slice: &Slice<Int8Run>, buffer: &'b mut [MaybeUninit<Line>]) -> &'b [Line] {
    let (stream, runs) = (&slice.stream, &slice.runs);
    let lines = &bytemuck::cast_slice::<u8, Line>(stream.panel.values)[runs.start * RUN / 8..runs.end * RUN / 8];
    let buffer = &mut buffer[..2 * lines.len()];
    for (index, (line, [low, high])) in (runs.start * RUN / 8..).zip(lines.iter().zip(buffer.as_chunks_mut().0)) {
        stream.prefetch_values(index * size_of::<Line>(), size_of::<Line>());
        low.write(nibbles(*line, false));
        high.write(nibbles(*line, true));
    }
    // SAFETY: all of `buffer` has been written.
    unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast(), buffer.len()) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn broadcast<T: bytemuck::Pod>(word: T) -> __m256i {
    _mm256_set1_epi32(cast(word))
}

/// Makes the compiler compute `sum` here. Left to itself it regroups a kernel's sums, and runs out of registers.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Adds `codes * x` to a vector of running sums.
///
/// 4-bit codes are summed in 16 bits: a lane takes 16 products of at most 15 * 127. A pair of 8-bit products can
/// saturate `vpmaddubsw`, so those codes are centred on 128 and their signs moved to `x`.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn accumulate<const CODES: u8>(sum: __m256i, codes: __m256i, x: __m256i) -> __m256i {
    if CODES != BYTES {
        return pinned(_mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, x)));
    }
    let centred = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(x, centred));
    pinned(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
}

/// The zero points' share of the dot products of `part` of a run, in the form of [`accumulate`]'s sums.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn start<const CODES: u8, const ZEROS: u8>(zeros: __m256i, x: &Int8Run, part: usize) -> __m256i {
    if ZEROS == MIDPOINT {
        return broadcast(x.midpoint_offset);
    }
    let offsets = broadcast(x.offsets[if ZEROS == PER_HALF { part } else { 2 }]);
    let zeros = _mm256_or_si256(zeros, _mm256_slli_epi32::<16>(zeros));
    match CODES {
        BYTES => _mm256_madd_epi16(_mm256_sub_epi16(zeros, _mm256_set1_epi16(128)), offsets),
        _ => _mm256_mullo_epi16(zeros, offsets),
    }
}

/// `lines` starts at the block's first run.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn kernel<const CODES: u8, const ZEROS: u8, const ROWS: usize>(
    lines: &[Line],
    stream: &Stream,
    int: IntFormat,
    block: Block<Int8Run>,
) {
    let (parts, run_lines) =
        (if ZEROS == PER_HALF { 2 } else { 1 }, if CODES == NIBBLES { RUN / 8 } else { RUN / QUAD });
    let (x, shift, quads) = (block.x::<ROWS>(), block.product.weights.shape.group_shift, RUN / QUAD / parts);
    let (runs, totals) = (block.runs.clone(), block.sums::<ROWS>());
    for (run, lines) in (0..runs.len()).zip(lines.chunks_exact(run_lines)) {
        if CODES != SPREAD {
            stream.prefetch_values(run * size_of_val(lines), size_of_val(lines));
        }
        for part in 0..parts {
            let group = ((runs.start + run) * RUN + part * RUN / 2) >> shift;
            let zeros = zeros(&stream.panel, group, if CODES == BYTES { 128 } else { 8 });
            let mut sums = [zeros; ROWS];
            for row in 0..ROWS {
                for half in 0..2 {
                    sums[row][half] = start::<CODES, ZEROS>(zeros[half], &x[row][run], part);
                }
            }
            eight_times!(index => {
                if index < quads {
                    let quad = part * quads + index;
                    let codes = if CODES == NIBBLES { nibbles(lines[quad / 2], index % 2 == 1) } else { lines[quad] };
                    for row in 0..ROWS {
                        let x = broadcast(x[row][run].codes.as_chunks::<QUAD>().0[quad]);
                        for half in 0..2 {
                            sums[row][half] = accumulate::<CODES>(sums[row][half], codes[half], x);
                        }
                    }
                }
            });
            let scales = stream.scales(int.scale_type, group);
            for row in 0..ROWS {
                let dot = |sum| if CODES == BYTES { sum } else { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) };
                let dots = [_mm256_cvtepi32_ps(dot(sums[row][0])), _mm256_cvtepi32_ps(dot(sums[row][1]))];
                let x_scale = _mm256_set1_ps(x[row][run].scale);
                let scales = [_mm256_mul_ps(scales[0], x_scale), _mm256_mul_ps(scales[1], x_scale)];
                *totals[row] = cast(add_product(cast(*totals[row]), dots, scales));
            }
        }
    }
}
