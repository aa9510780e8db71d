//! The activation functions, without branches or calls, so that each variant's compiler vectorizes them.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use crate::problem::{Activation, Function, Gate};

/// Activates as many values as both slices hold. With a gate, `sums` alternate gate, up.
#[inline(always)]
pub fn apply(activation: &Activation, sums: &[f32], out: &mut [f32]) {
    let relu = |x: f32| if x < 0.0 { 0.0 } else { x };
    let gate = activation.gate;
    match activation.function {
        Function::Identity => map(gate, sums, out, |x| x),
        Function::Relu => map(gate, sums, out, relu),
        Function::Relu2 => map(gate, sums, out, |x| relu(x) * relu(x)),
        Function::Silu { alpha } => map(gate, sums, out, |x| x / (1.0 + exp(-alpha * x))),
        Function::Gelu => map(gate, sums, out, gelu),
    }
}

#[inline(always)]
fn map(gate: Option<Gate>, sums: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
    let Some(Gate { gate_limit, activated_limit, up_limit, beta }) = gate else {
        for (out, &sum) in out.iter_mut().zip(sums) {
            *out = function(sum);
        }
        return;
    };
    for (out, &[gate, up]) in out.iter_mut().zip(sums.as_chunks().0) {
        *out = cap(function(cap(gate, gate_limit)), activated_limit) * (clamp(up, up_limit) + beta);
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// By tanh: (1 + tanh(u)) / 2 is sigmoid(2u).
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    x / (1.0 + exp(-FRAC_2_SQRT_PI * SQRT_2 * (x + 0.044715 * x * x * x)))
}

/// Unlike `f32::min`, keeps a NaN.
#[inline(always)]
fn cap(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn clamp(x: f32, limit: f32) -> f32 {
    cap(if x < -limit { -limit } else { x }, limit)
}

/// Within 3e-7 of `e^x`, relatively. Infinite from about 88.4, and zero below about -87.7.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer, biased as an exponent, in the low bits.
    const ROUND: f32 = ((3 << 22) + 127) as f32;
    // Two parts of ln 2; the first has few bits, so its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = cap(if x < -88.0 { -88.0 } else { x }, 89.0);
    let biased = x * LOG2_E + ROUND;
    let rest = x - (biased - ROUND) * LN_2[0] - (biased - ROUND) * LN_2[1];
    let tail = 1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0 + rest * (1.0 / 720.0)));
    (1.0 + rest * (1.0 + rest * (0.5 + rest * tail))) * f32::from_bits(biased.to_bits() << 23)
}
