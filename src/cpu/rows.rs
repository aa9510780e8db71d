//! Activations in the form that the kernels read.

use bytemuck::Zeroable;

use super::Threads;
use super::disjoint::{Bands, Window};
use super::schedule::{ELEMENT_COST, Grid, even_bands};
use super::tile::Product;
use super::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::{Float, Floats};
use crate::quant::Code;
use crate::quant::cpu::{RUN, collected, zeroed};

/// The most bytes of activations that one pass over the weights keeps; more tokens take more passes.
const SCRATCH_BYTES: usize = 32 << 20;
/// The most tokens in one pass.
const MAX_TOKENS: usize = 1024;
/// The most runs that are widened at a time.
const BATCH: usize = 8;
/// Making two int8 terms of a value takes about as long as this many multiply-adds.
const TERMS_COST: usize = 128;

/// [`RUN`] neighbouring activations of one row.
pub trait Run: Zeroable + Send + Sync + Sized + 'static {
    const NAME: &str;
    /// Fills as much of `out` as there are `values`.
    fn encode(variant: &Variant, values: &[F32Run], out: &mut [Self]);
    /// Leaves of `values` what their encoded `runs` miss.
    fn subtract(variant: &Variant, runs: &[Self], values: &mut [F32Run]);
    fn multiply(variant: &Variant, product: &Product<Self>, sums: &mut [f32]);
}

pub type F32Run = [f32; RUN];

impl Run for F32Run {
    const NAME: &str = "f32";

    fn encode(_: &Variant, values: &[F32Run], out: &mut [Self]) {
        out[..values.len()].copy_from_slice(values);
    }

    fn subtract(_: &Variant, _: &[Self], values: &mut [F32Run]) {
        values.fill([0.0; RUN]);
    }

    fn multiply(variant: &Variant, product: &Product<Self>, sums: &mut [f32]) {
        (variant.multiply_f32)(product, sums);
    }
}

/// `value = code * scale`, with codes within 127 of zero.
#[derive(Debug, Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Int8Run {
    pub codes: [i8; RUN],
    /// NaN if a value is not finite, so that it reaches the output.
    pub scale: f32,
    /// What a zero point of 1 adds to a dot product: over the first half, the second half and the whole run.
    pub offsets: [f32; 3],
    /// The whole run's offset times the default zero point of 4-bit weights, in the form that the variant sums in.
    pub midpoint_offset: i32,
}

impl Int8Run {
    /// `running_sum` is given an offset's parts from the first two and the last two of every four codes.
    /// Inlined, so that each variant compiles it for its own instruction set.
    #[inline(always)]
    pub fn new(values: &F32Run, running_sum: impl Fn([i16; 2]) -> i32) -> Self {
        // Adding this leaves the nearest integer in the low bits.
        const ROUND: f32 = (3 << 22) as f32;
        // As integers, magnitudes keep their order and NaN is the largest.
        let largest = f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        let inverse = if (127.0 / largest).is_finite() { 127.0 / largest } else { 0.0 };
        let mut codes = [0; RUN];
        if largest.is_finite() {
            for (code, value) in codes.iter_mut().zip(values) {
                *code = (value * inverse + ROUND).to_bits() as i8;
            }
        }
        let mut parts = [[0i16; 2]; 2];
        for (k, &code) in codes.iter().enumerate() {
            parts[k / (RUN / 2)][k / 2 % 2] -= i16::from(code);
        }
        let whole = [parts[0][0] + parts[1][0], parts[0][1] + parts[1][1]];
        Self {
            codes,
            scale: if largest.is_finite() { largest / 127.0 } else { f32::NAN },
            offsets: [parts[0], parts[1], whole].map(|[first, last]| (first + last).into()),
            midpoint_offset: running_sum(whole.map(|part| part * i16::from(Code::Int4.midpoint()))),
        }
    }
}

impl Run for Int8Run {
    const NAME: &str = "int8";

    fn encode(variant: &Variant, values: &[F32Run], out: &mut [Self]) {
        (variant.quantize)(values, out);
    }

    fn subtract(variant: &Variant, runs: &[Self], values: &mut [F32Run]) {
        with_lanes!(variant, _v => for (values, run) in values.iter_mut().zip(runs) {
            for (value, &code) in values.iter_mut().zip(&run.codes) {
                *value -= f32::from(code) * run.scale;
            }
        });
    }

    fn multiply(variant: &Variant, product: &Product<Self>, sums: &mut [f32]) {
        (variant.multiply_int8)(product, sums);
    }
}

/// A matrix of activations, each row padded with zeros to whole runs.
pub struct Rows<R> {
    runs: Vec<R>,
    stride: usize,
    width: usize,
    /// The padded width, in runs.
    length: usize,
    /// A row is the sum of this many stored ones, each of which holds what those before it miss.
    pub terms: usize,
    /// Of the latest bands, in stored rows.
    starts: Vec<usize>,
}

/// Writes `values` to a `row` of a window of [`Rows::bands`], from its run `first` on, and spoils them.
pub fn store<R: Run>(
    variant: &Variant,
    terms: usize,
    values: &mut [F32Run],
    window: &mut Window<R>,
    (row, first): (usize, usize),
) {
    for term in 0..terms {
        let out = &mut window.row(row * terms + term)[first..];
        R::encode(variant, values, out);
        if term + 1 < terms {
            R::subtract(variant, out, values);
        }
    }
}

impl<R: Run> Rows<R> {
    pub fn new(rows: usize, width: usize) -> Result<Self> {
        Self::with_terms(rows, width, width.div_ceil(RUN), 1)
    }

    /// With rows of `length` runs.
    pub fn with_terms(rows: usize, width: usize, length: usize, terms: usize) -> Result<Self> {
        // An odd stride keeps the rows of a tile out of each other's cache sets.
        let stride = length | 1;
        Ok(Self { runs: zeroed(rows * terms * stride)?, stride, width, length, terms, starts: Vec::new() })
    }

    /// How many of `tokens` go in one pass, if each needs `values` activations and no more than `useful` help.
    pub fn tokens_per_pass(tokens: usize, values: usize, useful: usize) -> usize {
        let most = (SCRATCH_BYTES / (values.div_ceil(RUN) * size_of::<R>())).min(useful).clamp(1, MAX_TOKENS);
        tokens.div_ceil(tokens.div_ceil(most))
    }

    /// A stored row.
    #[inline]
    pub fn row(&self, index: usize) -> &[R] {
        &self.runs[index * self.stride..][..self.length]
    }

    pub fn bands(&mut self, starts: &[usize], unit_runs: usize) -> Result<Bands<'_, R>> {
        self.starts = collected(starts.iter().map(|start| start * self.terms))?;
        Ok(Bands { data: &mut self.runs, stride: self.stride, starts: &self.starts, unit_columns: unit_runs })
    }

    /// Replaces the first rows with those of `x`. With an `order`, a row's value `k` is `x`'s `order[k]`.
    pub fn load(&mut self, threads: &dyn Threads, variant: &Variant, x: Floats, order: Option<&[u32]>) -> Result<()> {
        let Floats { kind: float, bytes: x } = x;
        let (row_bytes, terms) = (self.width * float.bytes(), self.terms);
        let starts = even_bands(x.len() / row_bytes, 4)?;
        // With several terms even one row is worth sharing.
        let (unit_runs, element_cost) =
            if terms > 1 && order.is_none() { (BATCH, TERMS_COST) } else { (self.length, ELEMENT_COST) };
        let (units, unit_bytes) = (self.width.div_ceil(unit_runs * RUN), unit_runs * RUN * float.bytes());
        let grid = Grid { jobs: starts.len() - 1, ..Grid::of_units(units, x.len() / float.bytes() * element_cost) };
        self.bands(&starts, unit_runs)?.fill(
            threads,
            grid,
            || zeroed::<u8>(order.map_or(0, |_| row_bytes)),
            |sorted, job, units, mut window| {
                let rows = x[starts[job] * row_bytes..starts[job + 1] * row_bytes].chunks_exact(row_bytes);
                for (index, row) in rows.enumerate() {
                    let row = order.map_or(row, |order| gather(float, row, order, sorted));
                    let bytes = &row[units.start * unit_bytes..row_bytes.min(units.end * unit_bytes)];
                    encode_row(variant, Floats { kind: float, bytes }, terms, &mut window, index);
                }
            },
        )
    }
}

fn gather<'a>(float: Float, row: &[u8], order: &[u32], out: &'a mut [u8]) -> &'a [u8] {
    fn gather<const N: usize>(row: &[u8], order: &[u32], out: &mut [u8]) {
        let (row, out) = (row.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        out.iter_mut().zip(order).for_each(|(out, &k)| *out = row[k as usize]);
    }
    (if float == Float::F32 { gather::<4> } else { gather::<2> })(row, order, out);
    out
}

fn encode_row<R: Run>(variant: &Variant, row: Floats, terms: usize, window: &mut Window<R>, index: usize) {
    let Floats { kind: float, bytes: row } = row;
    // Whole, aligned runs of f32 need no copy.
    let whole =
        if float == Float::F32 && terms == 1 { row.len() / size_of::<F32Run>() * size_of::<F32Run>() } else { 0 };
    let runs: &[F32Run] = bytemuck::try_cast_slice(&row[..whole]).unwrap_or_default();
    R::encode(variant, runs, window.row(index));
    let batches = row[size_of_val(runs)..].chunks(BATCH * RUN * float.bytes());
    for (first, bytes) in (runs.len()..).step_by(BATCH).zip(batches) {
        let mut runs = [[0.0; RUN]; BATCH];
        variant.widen(float, bytes, runs.as_flattened_mut());
        store(variant, terms, &mut runs[..bytes.len().div_ceil(RUN * float.bytes())], window, (index, first));
    }
}
