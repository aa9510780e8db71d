//! Kernels in plain Rust, for any CPU. Their inner loops run over a panel's channels, which compilers vectorize.

use super::activation;
use super::rows::{F32Run, Int8Run, Run};
use super::tile::Product;
use super::variant::Variant;
use crate::float::Floats;
use crate::quant::cpu::{PANEL, Panel, RUN, Shape};
use crate::quant::{Bits, Format};

pub static VARIANT: Variant =
    Variant { name: "portable", multiply_f32, multiply_int8, quantize: Int8Run::new, activate: activation::apply };

/// The smallest block: no scale changes within a step.
const STEP: usize = 16;

type Lanes = [f32; PANEL];

fn multiply_f32(product: &Product<F32Run>, sums: &mut [f32]) {
    multiply(product, sums, |run, first| (std::array::from_fn(|k| run[first + k]), 1.0));
}

/// A step's sums of code products stay below 2^24, so they are exact as floats.
fn multiply_int8(product: &Product<Int8Run>, sums: &mut [f32]) {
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
                    *sum += dot * (scale * x_scale);
                }
            }
        }
    }
}

/// Fills `weights` with the unscaled step that starts at `depth`, and returns its scales.
fn unpack(shape: &Shape, panel: &Panel, depth: usize, weights: &mut [Lanes; STEP]) -> Lanes {
    let mut scales = [1.0; PANEL];
    match shape.format {
        Format::Float(kind) => Floats { kind, bytes: panel.values }.read(depth * PANEL, weights.as_flattened_mut()),
        Format::Int(int) => {
            let group = depth >> shape.group_shift;
            Floats { kind: int.scale_type, bytes: panel.scales }.read(group * PANEL, &mut scales);
            let zeros = panel.zeros.as_chunks().0.get(group).copied().unwrap_or([int.bits.midpoint(); PANEL]);
            let lines = panel.values.as_chunks::<4>().0.as_chunks::<PANEL>().0;
            for (k, weights) in (depth..).zip(weights) {
                let (line, shift, mask) = match int.bits {
                    Bits::Four => (k / 8, k % 4 * 8 + k / 4 % 2 * 4, 15),
                    Bits::Eight => (k / 4, k % 4 * 8, 255),
                };
                for ((weight, word), zero) in weights.iter_mut().zip(lines[line]).zip(zeros) {
                    *weight = ((i32::from_le_bytes(word) >> shift & mask) - i32::from(zero)) as f32;
                }
            }
        }
    }
    scales
}
