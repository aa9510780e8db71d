//! Products with int8 activations. Each run's dot products are exact integers, which are then scaled in f32.

use std::mem::MaybeUninit;

use bytemuck::cast;

use super::read;
use super::stream::Stream;
use super::walk::{Block, Slice, each_panel, each_slice};
use crate::cpu::isa::{Floats, Isa, Lanes, Vectors, Words, unrolled, with_constant};
use crate::cpu::rows::{F32Run, Int8Run};
use crate::cpu::tile::Product;
use crate::quant::cpu::{Coding, LINE, PANEL, Panel, RUN, Storage, ZeroStorage};
use crate::quant::native::{Code, DOUBLED_E2M1};

// The codes, as const parameters.
const INT2: u8 = 0;
const INT4: u8 = 1;
const INT8: u8 = 2;
const E2M1: u8 = 3;

// Where zero points come from, as const parameters.
/// All are 8, and a block is at least a run. The sums start from [`Int8Run::midpoint_offset`].
const MIDPOINT: u8 = 0;
/// The same, with [`E2M1_ZERO`].
const TWICE_MIDPOINT: u8 = 1;
const PER_RUN: u8 = 2;
/// Blocks of 16.
const PER_HALF: u8 = 3;

/// Added to doubled E2M1 values, to make them unsigned.
const E2M1_ZERO: u8 = 16;
/// Depths in a word of activations.
const QUAD: usize = 4;
/// The runs of all the panels of a spread slice: about 20 KiB.
const SLICE_RUNS: usize = 32;

pub fn quantize<S: Isa>(isa: S, values: &[F32Run], out: &mut [Int8Run]) {
    isa.enter(
        #[inline(always)]
        || {
            for (out, values) in out.iter_mut().zip(values) {
                *out = Int8Run::new(values, S::running_sum);
            }
        },
    );
}

pub fn multiply<S: Isa>(isa: S, product: &Product<Int8Run>, sums: &mut [f32]) {
    let Storage::Codes(coding) = product.weights.shape.storage else { panic!("int8 activations need codes") };
    let multiply = match (coding.code, coding.block == Some(RUN / 2)) {
        (Code::Int2, false) => multiply_as::<S, INT2, false, PER_RUN>,
        (Code::Int2, true) => multiply_as::<S, INT2, false, PER_HALF>,
        (Code::Int4, false) if coding.zeros == ZeroStorage::Midpoint => multiply_as::<S, INT4, false, MIDPOINT>,
        (Code::Int4, false) => multiply_as::<S, INT4, false, PER_RUN>,
        (Code::Int4, true) => multiply_as::<S, INT4, false, PER_HALF>,
        (Code::Int8, false) => multiply_as::<S, INT8, true, PER_RUN>,
        (Code::Int8, true) => multiply_as::<S, INT8, true, PER_HALF>,
        (Code::E2m1, false) => multiply_as::<S, E2M1, false, TWICE_MIDPOINT>,
        (Code::E2m1, true) => multiply_as::<S, E2M1, false, PER_HALF>,
    };
    multiply(isa, coding, product, sums);
}

fn multiply_as<S: Isa, const CODE: u8, const WIDE: bool, const ZEROS: u8>(
    isa: S,
    coding: Coding,
    product: &Product<Int8Run>,
    sums: &mut [f32],
) {
    let (tiling, group_shift) = (S::INT8_TILING, product.weights.shape.group_shift);
    let stored = |panel| Stored::<S, CODE> { isa, coding, group_shift, panel };
    if product.rows.len() <= tiling.direct_limit {
        return each_panel(product, sums, S::STREAMED_ROWS, |stream, block| {
            with_constant!(ROWS = block.rows.len(), S::STREAMED_ROWS => {
                isa.enter(#[inline(always)] move || {
                    let stored = Stored::<S, CODE> { isa, coding, group_shift, panel: stream.panel };
                    kernel::<S, WIDE, ZEROS, ROWS, 1>(isa, Streamed(stored, *stream), block);
                })
            });
        });
    }
    let mut buffer = [const { MaybeUninit::uninit() }; SLICE_RUNS];
    each_slice(product, sums, (tiling.panels, SLICE_RUNS / tiling.panels), |slice| {
        let width = slice.panels.len();
        let buffer = &mut buffer[..slice.runs.len() * width];
        isa.enter(
            #[inline(always)]
            || {
                for (column, index) in slice.panels.clone().enumerate() {
                    let stored = stored(product.weights.panel(index));
                    for (at, run) in slice.runs.clone().enumerate() {
                        buffer[at * width + column].write(stored.spread::<ZEROS>(run));
                    }
                }
            },
        );
        // SAFETY: all of `buffer` has been written.
        let spread = unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast(), buffer.len()) };
        multiply_spread::<S, WIDE, ZEROS>(isa, spread, slice);
    });
}

fn multiply_spread<S: Isa, const WIDE: bool, const ZEROS: u8>(isa: S, spread: &[Spread<S>], slice: Slice<Int8Run>) {
    let width = slice.panels.len();
    slice.each_block(S::INT8_TILING.rows, |block| {
        with_constant!(ROWS = block.rows.len(), S::INT8_TILING.rows => {
            with_constant!(PANELS = width, S::INT8_TILING.panels => {
                let weights = spread.as_chunks::<PANELS>().0;
                isa.enter(#[inline(always)] move || kernel::<S, WIDE, ZEROS, ROWS, PANELS>(isa, weights, block))
            })
        });
    });
}

/// A kernel's weights. Runs count from its block's first, and a part is half a run if that is the block size.
trait Weights<S: Isa> {
    /// Four depths, a byte each.
    fn codes(&self, run: usize, panel: usize, quad: usize) -> Words<S>;
    fn scales(&self, run: usize, panel: usize, part: usize) -> Floats<S>;
    fn zeros(&self, run: usize, panel: usize, part: usize) -> Floats<S>;
    #[inline(always)]
    fn prefetch(&self, _run: usize) {}

    /// Whether reading the scales takes a branch. It must then come before the products: else the compiler loads all
    /// their activations ahead of the branch, and runs out of registers.
    #[inline(always)]
    fn branches(&self) -> bool {
        false
    }

    /// The scales, and the zero points if the kernel reads any.
    #[inline(always)]
    fn factors<const ZEROS: u8>(&self, run: usize, panel: usize, part: usize) -> [Floats<S>; 2] {
        let scales = self.scales(run, panel, part);
        [scales, if ZEROS < PER_RUN { scales } else { self.zeros(run, panel, part) }]
    }
}

/// One panel, as it is stored.
#[derive(Clone, Copy)]
struct Stored<'a, S, const CODE: u8> {
    isa: S,
    coding: Coding,
    group_shift: u32,
    panel: Panel<'a>,
}

impl<S: Isa, const CODE: u8> Stored<'_, S, CODE> {
    const BITS: usize = [2, 4, 8, 4][CODE as usize];
    const RUN_BYTES: usize = RUN * PANEL * Self::BITS / 8;

    #[inline(always)]
    fn group(&self, run: usize, part: usize) -> usize {
        (run * RUN + part * RUN / 2) >> self.group_shift
    }

    #[inline(always)]
    fn codes(&self, run: usize, quad: usize) -> Words<S> {
        let (v, lines) = (self.isa.vectors(), &self.panel.values[run * Self::RUN_BYTES..][..Self::RUN_BYTES]);
        let words = cast::<[u8; LINE], _>(lines.as_chunks().0[quad * Self::BITS / 8]);
        let mask = v.splat_word(cast([u8::MAX >> (8 - Self::BITS); QUAD]));
        let codes = v.and(v.shift_right(words, quad * Self::BITS % 8), mask);
        if CODE == E2M1 { v.look_up(UNSIGNED_E2M1, codes) } else { codes }
    }

    #[inline(always)]
    fn scales(&self, run: usize, part: usize) -> Floats<S> {
        read::scales(self.isa.vectors(), CODE == E2M1, &self.coding, &self.panel, self.group(run, part))
    }

    #[inline(always)]
    fn zeros(&self, run: usize, part: usize) -> Floats<S> {
        let v = self.isa.vectors();
        if CODE == E2M1 {
            return v.splat(E2M1_ZERO.into());
        }
        let zeros = read::zeros(v, &self.coding, &self.panel, self.group(run, part));
        v.sub(zeros, v.splat(if CODE == INT8 { S::WIDE_CENTRE } else { 0.0 }))
    }

    #[inline(always)]
    fn spread<const ZEROS: u8>(&self, run: usize) -> Spread<S> {
        let mut spread = Spread { codes: [self.codes(run, 0); _], parts: [MaybeUninit::uninit(); _] };
        unrolled!(quad < RUN / QUAD => { spread.codes[quad] = self.codes(run, quad) });
        for part in 0..parts(ZEROS) {
            spread.parts[2 * part].write(self.scales(run, part));
            if ZEROS >= PER_RUN {
                spread.parts[2 * part + 1].write(self.zeros(run, part));
            }
        }
        spread
    }
}

const UNSIGNED_E2M1: [u8; 16] = {
    let (mut table, mut code) = ([0; 16], 0);
    while code < 16 {
        table[code] = E2M1_ZERO.wrapping_add_signed(DOUBLED_E2M1[code]);
        code += 1;
    }
    table
};

const fn parts(zeros: u8) -> usize {
    if zeros == PER_HALF { 2 } else { 1 }
}

struct Streamed<'a, S, const CODE: u8>(Stored<'a, S, CODE>, Stream<'a>);

impl<S: Isa, const CODE: u8> Weights<S> for Streamed<'_, S, CODE> {
    #[inline(always)]
    fn codes(&self, run: usize, _: usize, quad: usize) -> Words<S> {
        self.0.codes(run, quad)
    }

    #[inline(always)]
    fn scales(&self, run: usize, _: usize, part: usize) -> Floats<S> {
        self.1.prefetch_scales(self.0.group(run, part) * PANEL * self.0.coding.scale_type.bytes());
        self.0.scales(run, part)
    }

    #[inline(always)]
    fn zeros(&self, run: usize, _: usize, part: usize) -> Floats<S> {
        self.0.zeros(run, part)
    }

    #[inline(always)]
    fn prefetch(&self, run: usize) {
        self.1.prefetch_values(run * Stored::<S, CODE>::RUN_BYTES, Stored::<S, CODE>::RUN_BYTES);
    }

    #[inline(always)]
    fn branches(&self) -> bool {
        true
    }
}

/// One run of one panel, unpacked.
struct Spread<S: Isa> {
    codes: [Words<S>; RUN / QUAD],
    /// The scales and the zero points of each part, as far as the kernel reads them.
    parts: [MaybeUninit<Floats<S>>; 4],
}

impl<S: Isa, const PANELS: usize> Weights<S> for &[[Spread<S>; PANELS]] {
    #[inline(always)]
    fn codes(&self, run: usize, panel: usize, quad: usize) -> Words<S> {
        self[run][panel].codes[quad]
    }

    #[inline(always)]
    fn scales(&self, run: usize, panel: usize, part: usize) -> Floats<S> {
        // SAFETY: `spread` wrote what a kernel with the same `ZEROS` reads.
        unsafe { self[run][panel].parts[2 * part].assume_init() }
    }

    #[inline(always)]
    fn zeros(&self, run: usize, panel: usize, part: usize) -> Floats<S> {
        // SAFETY: as above.
        unsafe { self[run][panel].parts[2 * part + 1].assume_init() }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "rows and panels index several arrays")]
fn kernel<S: Isa, const WIDE: bool, const ZEROS: u8, const ROWS: usize, const PANELS: usize>(
    isa: S,
    weights: impl Weights<S>,
    mut block: Block<Int8Run>,
) {
    let (v, x) = (isa.vectors(), block.x::<ROWS>());
    // Going on from the earlier slices' sums gives the same bits however the depth is sliced.
    let mut totals = [[v.splat(0.0); PANELS]; ROWS];
    block.each_sum::<ROWS, PANELS>(
        #[inline(always)]
        |row, panel, sum| totals[row][panel] = cast(*sum),
    );
    for run in 0..block.runs.len() {
        weights.prefetch(run);
        unrolled!(part < parts(ZEROS), 0 1 => {
            let early = if weights.branches() { Some(weights.factors::<ZEROS>(run, 0, part)) } else { None };
            let mut sums = [[v.splat_word(0); PANELS]; ROWS];
            if ZEROS < PER_RUN {
                for (sums, x) in sums.iter_mut().zip(x) {
                    let offset = v.splat_word(x[run].midpoint_offset);
                    *sums = [if ZEROS == TWICE_MIDPOINT { isa.double(offset) } else { offset }; PANELS];
                }
            }
            let quads = part * RUN / QUAD / 2..(part + 1) * RUN / QUAD / parts(ZEROS);
            let paired = if S::PAIRS_ROWS { ROWS / 2 * 2 } else { 0 };
            for row in (0..paired).step_by(2) {
                for panel in 0..PANELS {
                    let mut pair = isa.transpose_pair([sums[row][panel], sums[row + 1][panel]]);
                    for quad in quads.clone().step_by(2) {
                        let codes = [weights.codes(run, panel, quad), weights.codes(run, panel, quad + 1)];
                        let x = [x[row][run].codes.as_chunks().0[quad / 2], x[row + 1][run].codes.as_chunks().0[quad / 2]];
                        pair = isa.accumulate_pair::<WIDE>(pair, codes, x);
                    }
                    [sums[row][panel], sums[row + 1][panel]] = isa.transpose_pair(pair);
                }
            }
            unrolled!(index < RUN / QUAD / parts(ZEROS) => {
                let quad = quads.start + index;
                for panel in 0..PANELS {
                    let codes = weights.codes(run, panel, quad);
                    for row in paired..ROWS {
                        let x = v.splat_word(cast(x[row][run].codes.as_chunks::<QUAD>().0[quad]));
                        sums[row][panel] = isa.accumulate::<WIDE>(sums[row][panel], codes, x);
                    }
                }
            });
            for panel in 0..PANELS {
                let [scales, zeros] = if let Some(early) = early { early } else { weights.factors::<ZEROS>(run, panel, part) };
                for row in 0..ROWS {
                    let (x, mut dots) = (&x[row][run], v.to_floats(isa.finish::<WIDE>(sums[row][panel])));
                    if ZEROS >= PER_RUN {
                        dots = v.mul_add(zeros, v.splat(x.offsets[if ZEROS == PER_HALF { part } else { 2 }]), dots);
                    }
                    totals[row][panel] = v.mul_add(v.mul(dots, v.splat(x.scale)), scales, totals[row][panel]);
                }
            }
        });
    }
    block.each_sum::<ROWS, PANELS>(
        #[inline(always)]
        |row, panel, sum| *sum = cast(totals[row][panel]),
    );
}
