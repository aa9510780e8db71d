//! Kernels in plain Rust that give the bits of the vector ones. They are slow on a CPU with no fused multiply-add.

use super::decode::SPAN;
use super::portable::{STEP, unpack};
use crate::cpu::rows::{F32Run, Int8Run};
use crate::cpu::tile::Product;
use crate::quant::cpu::{PANEL, RUN};

/// As [`super::int8::multiply`].
pub fn multiply_int8(product: &Product<Int8Run>, sums: &mut [f32]) {
    let shape = &product.weights.shape;
    let part = RUN.min(1 << shape.group_shift);
    let mut weights = [[[0.0; PANEL]; STEP]; RUN / STEP];
    for (column, index) in product.panels.clone().enumerate() {
        let panel = product.weights.panel(index);
        for first in (0..shape.runs * RUN).step_by(part) {
            let mut scales = [0.0; PANEL];
            for (depth, weights) in (first..first + part).step_by(STEP).zip(&mut weights) {
                scales = unpack(shape, &panel, depth, weights);
            }
            for (&row, sums) in product.rows.iter().zip(sums.chunks_exact_mut(product.columns())) {
                // They stay below 2^24, so they are exact as floats.
                let (x, mut dots) = (&product.x.row(row as usize)[first / RUN], [0.0; PANEL]);
                for (&code, weights) in x.codes[first % RUN..][..part].iter().zip(weights.as_flattened()) {
                    dots.iter_mut().zip(weights).for_each(|(dot, weight)| *dot += f32::from(code) * weight);
                }
                for ((sum, dot), scale) in sums[column * PANEL..][..PANEL].iter_mut().zip(dots).zip(scales) {
                    *sum = (dot * x.scale).mul_add(scale, *sum);
                }
            }
        }
    }
}

/// As [`super::float::multiply`] for few rows and unquantized weights.
pub fn multiply_f32(product: &Product<F32Run>, sums: &mut [f32]) {
    let (shape, mut weights) = (&product.weights.shape, [[[0.0; PANEL]; STEP]; SPAN / STEP]);
    for (column, index) in product.panels.clone().enumerate() {
        let panel = product.weights.panel(index);
        for first in (0..shape.runs * RUN).step_by(SPAN) {
            let span = first..(first + SPAN).min(shape.runs * RUN);
            for (depth, weights) in span.clone().step_by(STEP).zip(&mut weights) {
                unpack(shape, &panel, depth, weights);
            }
            for (&row, sums) in product.rows.iter().zip(sums.chunks_exact_mut(product.columns())) {
                let (x, mut chains) = (&product.x.row(row as usize).as_flattened()[span.clone()], [[0.0; PANEL]; 2]);
                for (depth, (&x, weights)) in x.iter().zip(weights.as_flattened()).enumerate() {
                    chains[depth / 4 % 2]
                        .iter_mut()
                        .zip(weights)
                        .for_each(|(sum, weight)| *sum = weight.mul_add(x, *sum));
                }
                for chain in chains {
                    sums[column * PANEL..][..PANEL].iter_mut().zip(chain).for_each(|(sum, chain)| *sum += chain);
                }
            }
        }
    }
}
