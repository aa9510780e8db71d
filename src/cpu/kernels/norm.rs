//! The RMS norm of a sum, and narrow projections of it.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::convert;
use crate::cpu::isa::{LANES, Lanes, Line, with_constant};
use crate::cpu::memory::{bytes, load, store};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::{Float, Floats};
use crate::quant::zeroed;

/// The rows, and the channels, that are projected together. A result has the same bits in any company.
const BAND: usize = 4;
const GROUP: usize = 4;

/// One thread's rows of floats.
struct Buffers {
    /// Which band `normalized` is.
    band: Option<usize>,
    /// The first output of each row, padded with zeros to whole vectors.
    normalized: Vec<Line>,
    sum: Vec<f32>,
    spare: Vec<f32>,
}

/// How the work is cut: a unit is a group of a band's projected channels, or a row if there are none.
#[derive(Clone, Copy)]
struct Units {
    band_rows: usize,
    groups: usize,
    channels: usize,
}

/// Each thread normalizes a band for itself, which takes less time than waiting for another to. The one with the band's
/// first unit stores it.
pub unsafe fn run(norm: &abi::Norm, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (rows, width, channels) = (norm.rows as usize, norm.width as usize, norm.channels.iter().sum::<i32>() as usize);
    let band_rows = if channels > 0 { rows.clamp(1, BAND) } else { 1 };
    let cut = Units { band_rows, groups: channels.div_ceil(GROUP).max(1), channels };
    let grid = Grid::of_units(rows.div_ceil(band_rows) * cut.groups, rows * channels.max(1) * width * ELEMENT_COST);
    let buffers = || {
        let normalized = zeroed(band_rows * width.div_ceil(LANES))?;
        Ok(Buffers { band: None, normalized, sum: zeroed(width)?, spare: zeroed(width)? })
    };
    schedule::run(threads, grid, buffers, |buffers, _, units| {
        // SAFETY: the caller's promise, and each unit is one thread's.
        with_lanes!(variant, v => unsafe { run_units(v, norm, cut, units, buffers) });
    })
}

#[inline(always)]
unsafe fn run_units<V: Lanes>(v: V, norm: &abi::Norm, cut: Units, units: Range<usize>, buffers: &mut Buffers) {
    for unit in units {
        let (band, group) = (unit / cut.groups, unit % cut.groups);
        let rows = band * cut.band_rows..((band + 1) * cut.band_rows).min(norm.rows as usize);
        // SAFETY: the caller's promise.
        unsafe {
            if buffers.band.replace(band) != Some(band) || group == 0 {
                normalize_band(v, norm, rows.clone(), group == 0, buffers);
            }
            for first in (group * GROUP..cut.channels.min((group + 1) * GROUP)).step_by(V::WIDE_TILE) {
                let (channels, x) = (first..cut.channels.min(first + V::WIDE_TILE), cast_slice(&buffers.normalized));
                with_constant!(ROWS = rows.len(), BAND => project::<V, ROWS>(v, norm, rows.start, channels, x));
            }
        }
    }
}

#[inline(always)]
unsafe fn normalize_band<V: Lanes>(v: V, norm: &abi::Norm, rows: Range<usize>, stores: bool, buffers: &mut Buffers) {
    let (float, width) = (float_of_code(norm.type_), norm.width as usize);
    let Buffers { sum, normalized, spare, .. } = buffers;
    for (index, row) in rows.enumerate() {
        let normalized = &mut cast_slice_mut(normalized)[index * width.next_multiple_of(LANES)..][..width];
        // SAFETY: the caller's promise.
        unsafe {
            add_up(v, norm, row, sum, [normalized, spare]);
            normalize(v, float, sum, (norm.gains[0], norm.epsilon), normalized);
            if !stores {
                continue;
            }
            store(v, float, normalized, norm.outputs[0], row * width);
            store(v, float, sum, norm.sum, row * width);
            for (&gain, output) in norm.gains.iter().zip(norm.outputs).skip(1) {
                if gain != Pointer::NULL {
                    normalize(v, float, sum, (gain, norm.epsilon), spare);
                    store(v, float, spare, output, row * width);
                }
            }
        }
    }
}

/// Stores up to [`Lanes::WIDE_TILE`] `channels` of the rows `x`, which are those from `first_row` on.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "rows and columns index several arrays")]
unsafe fn project<V: Lanes, const ROWS: usize>(
    v: V,
    norm: &abi::Norm,
    first_row: usize,
    channels: Range<usize>,
    x: &[V::Floats],
) {
    let (kind, width) = (float_of_code(norm.weight_type), norm.width as usize);
    let (whole, vectors, size) = (width / LANES, width.div_ceil(LANES), kind.bytes());
    let weights: [&[u8]; GROUP] = std::array::from_fn(|column| {
        let channel = (channels.start + column).min(channels.end - 1);
        // SAFETY: the caller's promise.
        unsafe { bytes(norm.weights.at(channel * width.next_multiple_of(8) * size), width * size) }
    });
    let x: [&[V::Floats]; ROWS] = std::array::from_fn(|row| &x[row * vectors..][..vectors]);
    let mut sums = [[v.splat(0.0); ROWS]; GROUP];
    for at in 0..whole {
        for column in 0..V::WIDE_TILE {
            let weights = convert::load(v, kind, weights[column], at);
            for row in 0..ROWS {
                sums[column][row] = v.mul_add(x[row][at], weights, sums[column][row]);
            }
        }
    }
    for (channel, (sums, weights)) in channels.zip(sums.into_iter().zip(weights)) {
        let mut rest = [0.0; LANES];
        convert::widen(v, kind, &weights[whole * LANES * size..], &mut rest);
        // SAFETY: the caller's promise.
        let bias = Floats { kind: Float::F32, bytes: unsafe { bytes(norm.biases.at(channel * 4), 4) } }.get(0);
        let counts = norm.channels.map(|count| count as usize);
        let which = usize::from(channel >= counts[0]);
        for (row, sum) in sums.into_iter().enumerate() {
            let sum = x[row].get(whole).map_or(
                sum,
                #[inline(always)]
                |&x| v.mul_add(x, cast(rest), sum),
            );
            let at = (first_row + row) * counts[which] + channel - which * counts[0];
            // SAFETY: the caller's promise.
            unsafe { store(v, float_of_code(norm.type_), &[v.total(sum) + bias], norm.projections[which], at) };
        }
    }
}

#[inline(always)]
unsafe fn add_up<V: Lanes>(v: V, norm: &abi::Norm, row: usize, sum: &mut [f32], [raw, scaled]: [&mut [f32]; 2]) {
    let float = float_of_code(norm.type_);
    let bias = abi::Term {
        values: norm.bias,
        rows: 1,
        stride: 0,
        scaling: abi::Scaling { factor: 1.0, ..Default::default() },
    };
    sum.fill(-0.0);
    for (index, term) in norm.terms.iter().chain([&bias]).enumerate().filter(|(_, term)| term.values != Pointer::NULL) {
        let abi::Scaling { gain, epsilon, factor } = term.scaling;
        // SAFETY: the caller's promise.
        unsafe {
            if index == 2 {
                normalize(v, float, sum, (norm.inner.gain, norm.inner.epsilon), scaled);
                sum.iter_mut().zip(&*scaled).for_each(|(sum, value)| *sum = value * norm.inner.factor);
            }
            load(v, float, term.values, row % term.rows as usize * term.stride as usize, raw);
            if gain != Pointer::NULL {
                normalize(v, float, raw, (gain, epsilon), scaled);
            }
        }
        for (sum, value) in sum.iter_mut().zip(if gain == Pointer::NULL { &*raw } else { &*scaled }) {
            *sum += value * factor;
        }
    }
}

#[inline(always)]
unsafe fn normalize<V: Lanes>(v: V, float: Float, values: &[f32], (gain, epsilon): (Pointer, f32), out: &mut [f32]) {
    let factor = (dot(v, values, values) / values.len() as f32 + epsilon).sqrt().recip();
    // SAFETY: the caller's promise.
    unsafe { load(v, float, gain, 0, out) };
    for (gain, value) in out.iter_mut().zip(values) {
        *gain *= value * factor;
    }
}

/// Of two slices of one length.
#[inline(always)]
pub fn dot<V: Lanes>(v: V, left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = left.as_chunks::<{ 2 * LANES }>();
    let (right, right_rest) = right.as_chunks::<{ 2 * LANES }>();
    let mut sums = [v.splat(0.0); 2];
    for (&left, &right) in left.iter().zip(right) {
        let [left, right]: [[V::Floats; 2]; 2] = [cast(left), cast(right)];
        sums = [v.mul_add(left[0], right[0], sums[0]), v.mul_add(left[1], right[1], sums[1])];
    }
    v.total(v.add(sums[0], sums[1])) + left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum::<f32>()
}
