//! The causal convolution. A unit of work is a band of channels through a run of tokens.

use super::sequence::{self, Sequence};
use super::{Array, sigmoid};
use crate::backend::{Pointer, Threads, abi};
use crate::cpu::isa::Lanes;
use crate::cpu::memory::bytes;
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;

const TAPS: usize = abi::MAX_TAPS as usize;
/// With its weights, this many fit the first cache.
const BAND: usize = 512;
/// Only a sequence's first run reads the past, so that run can overwrite it.
const RUN: usize = 64;

/// The header's x for the latest tokens, each at its position modulo their number.
type Window = [[f32; BAND]; TAPS];

struct Band<'a> {
    c: &'a abi::Convolution,
    sequence: &'a Sequence,
    first: usize,
    width: usize,
}

pub unsafe fn run(c: &abi::Convolution, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (channels, output) = (c.channels as usize, Array::new(c.output, c.type_));
    // SAFETY: the caller's promise.
    let sequences = unsafe { sequence::all(&c.packing, c.batch, c.tokens) };
    let (lines, width) = if c.channels_last != 0 { (1, channels) } else { (channels, 1) };
    for line in 0..lines {
        // SAFETY: likewise.
        unsafe { sequence::clear_padding(&sequences, c.tokens, output.skip(line * c.tokens as usize), width) };
    }
    let runs = sequences.iter().flat_map(|own| (0..own.tokens.max(1)).step_by(RUN).map(move |start| (own, start)));
    let (runs, bands) = (Vec::from_iter(runs), channels.div_ceil(BAND));
    let rows = sequences.iter().map(|sequence| sequence.tokens + 1).sum::<usize>();
    let grid = Grid::of_units(runs.len() * bands, rows * channels * TAPS * ELEMENT_COST);
    schedule::run(
        threads,
        grid,
        || Ok(()),
        |(), _, units| {
            with_lanes!(variant, v => for unit in units {
                let ((sequence, start), first) = (runs[unit / bands], unit % bands * BAND);
                let band = Band { c, sequence, first, width: BAND.min(channels - first) };
                // SAFETY: the caller's promise, and each unit is one thread's.
                unsafe { band.run(v, start) };
            });
        },
    )
}

impl Band<'_> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(&self, v: V, start: usize) {
        let (c, width) = (self.c, self.width);
        let (tokens, channels, taps) = (self.sequence.tokens, c.channels as usize, c.taps as usize);
        let (mut window, mut sums) = ([[0.0; BAND]; TAPS], [0.0; BAND]);
        let (sums, output) = (&mut sums[..width], abi::ByToken { data: c.output, stride: channels as i64 });
        // SAFETY: the caller's promise.
        unsafe {
            let table: &[f32] = bytemuck::cast_slice(bytes(c.table, (TAPS + 1) * channels * size_of::<f32>()));
            let row = |row: usize| &table[row * channels + self.first..][..width];
            self.read_history(v, start, &mut window);
            for token in start..tokens.min(start + RUN) {
                self.read_token(v, token, &mut window[token % TAPS][..width]);
                sums.copy_from_slice(row(TAPS));
                for age in (0..taps).rev() {
                    let terms = row(TAPS - 1 - age).iter().zip(&window[(token + TAPS - age) % TAPS]);
                    sums.iter_mut().zip(terms).for_each(|(sum, (weight, x))| *sum += weight * x);
                }
                if c.silu != 0 {
                    for sum in sums.iter_mut() {
                        *sum *= sigmoid(*sum);
                    }
                }
                self.multiply(v, c.gate, token, sums);
                let (array, step) = self.of_token(output, token);
                array.write(v, step, sums);
            }
            if let Some(present) = self.state(c.present, self.sequence.target).filter(|_| start == 0) {
                if tokens > RUN {
                    self.read_history(v, tokens, &mut window);
                }
                for age in 1..taps {
                    let (array, step) = self.of_state(present, age);
                    array.write(v, step, &window[(tokens + TAPS - age) % TAPS][..width]);
                }
            }
        }
    }

    /// The band's first element, and the step to its next.
    #[inline(always)]
    fn of_token(&self, array: abi::ByToken, token: usize) -> (Array, usize) {
        let (c, whole) = (self.c, Array::new(array.data, self.c.type_));
        let (tokens, channels, row) = (c.tokens as usize, c.channels as usize, self.sequence.first_row + token);
        match c.channels_last {
            0 => (whole.skip((row / tokens * channels + self.first) * tokens + row % tokens), tokens),
            _ => (whole.skip(row * array.stride as usize + self.first), 1),
        }
    }

    /// Likewise, for the token `age` before the state's end.
    #[inline(always)]
    fn of_state(&self, state: Array, age: usize) -> (Array, usize) {
        let (length, channels) = (self.c.taps as usize - 1, self.c.channels as usize);
        match self.c.state_channels_last {
            0 => (state.skip((self.first + 1) * length - age), length),
            _ => (state.skip((length - age) * channels + self.first), 1),
        }
    }

    /// A slot of the past or the present.
    #[inline(always)]
    fn state(&self, array: Pointer, slot: Option<usize>) -> Option<Array> {
        Some(Array::optional(array, self.c.type_)?.skip(slot? * (self.c.taps as usize - 1) * self.c.channels as usize))
    }

    #[inline(always)]
    unsafe fn multiply<V: Lanes>(&self, v: V, by: abi::ByToken, token: usize, values: &mut [f32]) {
        if Array::optional(by.data, self.c.type_).is_some() {
            let mut factors = [0.0; BAND];
            // SAFETY: the caller's promise.
            unsafe { self.of_token(by, token).0.read(v, 1, &mut factors[..self.width]) };
            values.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);
        }
    }

    #[inline(always)]
    unsafe fn read_token<V: Lanes>(&self, v: V, token: usize, out: &mut [f32]) {
        let (array, step) = self.of_token(self.c.input, token);
        // SAFETY: the caller's promise.
        unsafe {
            array.read(v, step, out);
            self.multiply(v, self.c.factor, token, out);
        }
    }

    /// Reads the tokens just before `end`. It leaves those that an absent past would hold.
    #[inline(always)]
    unsafe fn read_history<V: Lanes>(&self, v: V, end: usize, window: &mut Window) {
        for age in 1..self.c.taps as usize {
            let out = &mut window[(end + TAPS - age) % TAPS][..self.width];
            // SAFETY: the caller's promise.
            unsafe {
                if age <= end {
                    self.read_token(v, end - age, out);
                } else if let Some(past) = self.state(self.c.past, self.sequence.source) {
                    let (array, step) = self.of_state(past, age - end);
                    array.read(v, step, out);
                }
            }
        }
    }
}
