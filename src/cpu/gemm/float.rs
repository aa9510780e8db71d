//! Products with f32 activations. Few rows decode weights in registers; many decode a slice once, into the L1 cache.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::decode::{BF16, Decoder, E2M1, F16, F32, FLOAT_ZEROS, STEP, SYMMETRIC, WHOLE_ZEROS};
use super::stream::Stream;
use super::walk::{Block, Slice, each_panel, each_slice};
use crate::cpu::isa::{DIRECT_ROWS, Vectors, unrolled, with_constant};
use crate::cpu::rows::F32Run;
use crate::cpu::tile::Product;
use crate::float::Float;
use crate::quant::cpu::{Coding, Packed, RUN, Storage, ZeroStorage};
use crate::quant::native::Code;

/// The most vectors in a decoded slice: 32 KiB.
const SLICE_VECTORS: usize = 512;
/// The most runs in a decoded slice.
const SLICE_RUNS: usize = 8;
/// Up to this many rows, a run has so little arithmetic that the loops around it take a good part of the time.
const SHORT_ROWS: usize = 2;

pub fn multiply<V: Vectors>(v: V, product: &Product<F32Run>, sums: &mut [f32]) {
    let multiply = match product.weights.shape.storage {
        Storage::Codes(Coding { code, zeros, .. }) => match (code, zeros) {
            (Code::Int2, ZeroStorage::Floats(_)) => multiply_as::<V, 2, FLOAT_ZEROS>,
            (Code::Int2, ZeroStorage::Bytes) => multiply_as::<V, 2, WHOLE_ZEROS>,
            (Code::Int2, ZeroStorage::Midpoint) => multiply_as::<V, 2, SYMMETRIC>,
            (Code::Int4, ZeroStorage::Floats(_)) => multiply_as::<V, 4, FLOAT_ZEROS>,
            (Code::Int4, ZeroStorage::Bytes) => multiply_as::<V, 4, WHOLE_ZEROS>,
            (Code::Int4, ZeroStorage::Midpoint) => multiply_as::<V, 4, SYMMETRIC>,
            (Code::Int8, ZeroStorage::Floats(_)) => multiply_as::<V, 8, FLOAT_ZEROS>,
            (Code::Int8, _) => multiply_as::<V, 8, WHOLE_ZEROS>,
            (Code::E2m1, _) => multiply_as::<V, 4, E2M1>,
        },
        Storage::Float(Float::F32) => multiply_as::<V, 32, F32>,
        Storage::Float(Float::F16) => multiply_as::<V, 16, F16>,
        Storage::Float(Float::Bf16) => multiply_as::<V, 16, BF16>,
    };
    multiply(v, product, sums);
}

fn multiply_as<V: Vectors, const BITS: usize, const KIND: u8>(v: V, product: &Product<F32Run>, sums: &mut [f32]) {
    let (decoder, tiling) = (&Decoder::<V, BITS, KIND>::new(v, &product.weights.shape), V::F32_TILING);
    if product.mean_rows <= tiling.direct_limit {
        return each_panel(product, sums, DIRECT_ROWS, |stream, block| {
            with_constant!(ROWS = block.rows.len(), DIRECT_ROWS => {
                v.enter(#[inline(always)] move || match decoder.of_single_runs() {
                    Some(decoder) if ROWS <= SHORT_ROWS => direct::<V, BITS, KIND, ROWS>(decoder, *stream, block),
                    _ => direct::<V, BITS, KIND, ROWS>(*decoder, *stream, block),
                })
            });
        });
    }
    let mut buffer = [MaybeUninit::uninit(); SLICE_VECTORS];
    let depth = SLICE_RUNS.min(SLICE_VECTORS / RUN / tiling.panels);
    each_slice(product, sums, (tiling.panels, depth), |slice| {
        let weights = v.enter(
            #[inline(always)]
            || expand(*decoder, product.weights, slice.panels.clone(), slice.runs.clone(), &mut buffer),
        );
        multiply_expanded(v, weights, slice);
    });
}

/// Takes a whole panel. Each row has two sums, which take turns by four depths, to hide the latency of multiply-adds.
/// Rows too many to hold both take a pass for each, which gives the same bits.
#[inline(always)]
fn direct<V: Vectors, const BITS: usize, const KIND: u8, const ROWS: usize>(
    decoder: Decoder<V, BITS, KIND>,
    stream: Stream,
    block: Block<F32Run>,
) {
    let (v, panel, step_bytes) = (decoder.v, &stream.panel, Decoder::<V, BITS, KIND>::STEP_BYTES);
    let runs = 0..block.runs.len();
    assert_eq!(panel.values.len(), runs.len() * RUN / STEP * step_bytes);
    let (x, mut totals) = (block.x::<ROWS>(), [[v.splat(0.0)]; ROWS]);
    for (group, steps) in decoder.spans(&runs) {
        let offsets = decoder.offsets(panel, group);
        stream.prefetch_scales(decoder.scale_offset(group));
        unrolled!(pass < ROWS.div_ceil(V::CHAINED_ROWS), 0 1 => {
            let chains = if ROWS <= V::CHAINED_ROWS { 0..2 } else { pass..pass + 1 };
            let mut sums = [[v.splat(0.0); ROWS]; 2];
            for step in steps.clone() {
                // SAFETY: the panel and each row of `x` hold all the steps of the block's runs.
                let bytes = unsafe { panel.values.get_unchecked(step * step_bytes..(step + 1) * step_bytes) };
                if pass == 0 {
                    stream.prefetch_values(step * step_bytes, step_bytes);
                }
                let mut starts = [std::ptr::null(); ROWS];
                for (start, x) in starts.iter_mut().zip(x) {
                    *start = unindexed(x.as_flattened().as_ptr().wrapping_add(step * STEP));
                }
                unrolled!(index < STEP => {
                    let (depth, weights) = decoder.decode(bytes, &offsets, index);
                    if chains.contains(&(depth / 4 % 2)) {
                        for (sum, start) in sums[depth / 4 % 2].iter_mut().zip(starts) {
                            // SAFETY: as above.
                            *sum = v.mul_add(weights, v.splat(unsafe { *start.add(depth) }), *sum);
                        }
                    }
                });
            }
            let scales = decoder.scales(panel, group);
            for sums in &sums[chains] {
                for ([total], &sum) in totals.iter_mut().zip(sums) {
                    *total = v.mul_add(sum, scales, *total);
                }
            }
        });
    }
    block.add(v, totals);
}

/// Keeps an address in one register. Intel's cores issue a multiply-add whose operand has an index as two operations.
#[inline(always)]
fn unindexed(pointer: *const f32) -> *const f32 {
    let mut address = pointer.expose_provenance();
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
    std::ptr::with_exposed_provenance(address)
}

/// The scaled weights of `panels` over `runs`, indexed `[depth][panel]`.
#[inline(always)]
fn expand<'b, V: Vectors, const BITS: usize, const KIND: u8>(
    decoder: Decoder<V, BITS, KIND>,
    weights: &Packed,
    panels: Range<usize>,
    runs: Range<usize>,
    buffer: &'b mut [MaybeUninit<V::Floats>],
) -> &'b [V::Floats] {
    let (width, step_bytes) = (panels.len(), Decoder::<V, BITS, KIND>::STEP_BYTES);
    let buffer = &mut buffer[..runs.len() * RUN * width];
    for (column, index) in panels.enumerate() {
        let panel = &weights.panel(index);
        for (group, steps) in decoder.spans(&runs) {
            let (offsets, scales) = (decoder.offsets(panel, group), decoder.scales(panel, group));
            for step in steps {
                let bytes = &panel.values[(runs.start * RUN / STEP + step) * step_bytes..][..step_bytes];
                unrolled!(index < STEP => {
                    let (depth, weights) = decoder.decode(bytes, &offsets, index);
                    // SAFETY: the buffer holds every depth of the runs, for each column.
                    let out = unsafe { buffer.get_unchecked_mut((step * STEP + depth) * width + column) };
                    out.write(decoder.v.mul(weights, scales));
                });
            }
        }
    }
    // SAFETY: the spans cover every step of the runs, and each step wrote all its depths.
    unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast(), buffer.len()) }
}

fn multiply_expanded<V: Vectors>(v: V, weights: &[V::Floats], slice: Slice<F32Run>) {
    let width = slice.panels.len();
    slice.each_block(V::F32_TILING.rows, |block| {
        with_constant!(ROWS = block.rows.len(), V::F32_TILING.rows => {
            with_constant!(PANELS = width, V::F32_TILING.panels => {
                v.enter(#[inline(always)] move || expanded::<V, ROWS, PANELS>(v, weights, block))
            })
        });
    });
}

#[inline(always)]
fn expanded<V: Vectors, const ROWS: usize, const PANELS: usize>(v: V, weights: &[V::Floats], block: Block<F32Run>) {
    let x = block.x::<ROWS>();
    assert_eq!(weights.len(), x[0].len() * RUN * PANELS);
    let mut sums = [[v.splat(0.0); PANELS]; ROWS];
    for (step, weights) in weights.as_chunks::<PANELS>().0.as_chunks::<4>().0.iter().enumerate() {
        unrolled!(index < 4 => {
            for row in 0..ROWS {
                // SAFETY: every row is as long as the weights.
                let x = v.splat(unsafe { *x[row].as_flattened().get_unchecked(4 * step + index) });
                for (sum, &weights) in sums[row].iter_mut().zip(&weights[index]) {
                    *sum = v.mul_add(weights, x, *sum);
                }
            }
        });
    }
    block.add(v, sums);
}
