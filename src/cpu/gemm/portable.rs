//! Kernels in plain Rust, for any CPU. Their inner loops run over a panel's channels, which compilers vectorize.

use crate::cpu::rows::{F32Run, Int8Run, Run};
use crate::cpu::tile::Product;
use crate::float::Floats;
use crate::quant::cpu::{Coding, PANEL, Panel, RUN, Shape, Storage, ZeroStorage, depth_at};
use crate::quant::native::{Code, DOUBLED_E2M1};

/// The smallest block: no scale changes within a step.
pub const STEP: usize = 16;

type Lanes = [f32; PANEL];

pub fn quantize(values: &[F32Run], out: &mut [Int8Run]) {
    out.iter_mut().zip(values).for_each(|(out, values)| *out = Int8Run::new(values, |_| 0));
}

pub fn multiply_f32(product: &Product<F32Run>, sums: &mut [f32]) {
    multiply(product, sums, |run, first| (std::array::from_fn(|k| run[first + k]), 1.0));
}

/// A step's sums of code products stay below 2^24, so they are exact as floats.
pub fn multiply_int8(product: &Product<Int8Run>, sums: &mut [f32]) {
    multiply(product, sums, |run, first| (std::array::from_fn(|k| run.codes[first + k].into()), run.scale));
}

/// `read(run, first)` gives a step of activations and their scale.
fn multiply<R: Run>(product: &Product<R>, sums: &mut [f32], read: impl Fn(&R, usize) -> ([f32; STEP], f32)) {
    let shape = &product.weights.shape;
    let mut weights = [[0.0; PANEL]; STEP];
    for (column, index) in product.panels.clone().enumerate() {
        let panel = product.weights.panel(index);
        for depth in (0..shape.runs * RUN).step_by(STEP) {
            let scales = unpack(shape, &panel, depth, &mut weights);
            for (&row, sums) in product.rows.iter().zip(sums.chunks_exact_mut(product.columns())) {
                let (x, x_scale) = read(&product.x.row(row as usize)[depth / RUN], depth % RUN);
                let mut dots = [0.0; PANEL];
                for (x, weights) in x.iter().zip(&weights) {
                    dots.iter_mut().zip(weights).for_each(|(dot, weight)| *dot += x * weight);
                }
                for ((sum, dot), scale) in sums[column * PANEL..][..PANEL].iter_mut().zip(dots).zip(scales) {
                    *sum += dot * x_scale * scale;
                }
            }
        }
    }
}

/// Fills `weights` with the unscaled step that starts at `depth`, and returns its scales.
pub fn unpack(shape: &Shape, panel: &Panel, depth: usize, weights: &mut [Lanes; STEP]) -> Lanes {
    let mut scales = [1.0; PANEL];
    let coding = match shape.storage {
        Storage::Codes(coding) => coding,
        Storage::Float(kind) => {
            Floats { kind, bytes: panel.values }.read(depth * PANEL, weights.as_flattened_mut());
            return scales;
        }
    };
    let (group, bits) = (depth >> shape.group_shift, coding.code.bits());
    coding.scale_type.decode(&panel.scales[group * PANEL * coding.scale_type.bytes()..], &mut scales);
    scales.iter_mut().zip(panel.factors).for_each(|(scale, factor)| *scale *= factor);
    let zeros = zeros(&coding, panel, group);
    let lines = &panel.values.as_chunks::<4>().0.as_chunks::<PANEL>().0[depth * bits / 32..];
    for (line, bit) in (0..STEP).map(|index| (index * bits / 32, index * bits % 32)) {
        let codes = lines[line].map(|word| i32::from_le_bytes(word) >> bit & ((1 << bits) - 1));
        weights[depth_at(bits, line, bit)] = match coding.code {
            Code::E2m1 => codes.map(|code| DOUBLED_E2M1[code as usize].into()),
            _ => std::array::from_fn(|lane| codes[lane] as f32 - zeros[lane]),
        };
    }
    scales
}

fn zeros(coding: &Coding, panel: &Panel, group: usize) -> Lanes {
    let mut zeros = [coding.code.midpoint().into(); PANEL];
    match coding.zeros {
        ZeroStorage::Midpoint => {}
        ZeroStorage::Bytes => zeros = panel.zeros.as_chunks().0[group].map(f32::from),
        ZeroStorage::Floats(kind) => Floats { kind, bytes: panel.zeros }.read(group * PANEL, &mut zeros),
    }
    zeros
}
