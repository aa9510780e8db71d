//! The gates around a recurrence: those of its decay and rate, and the gated norm of its output.

use super::{Array, sigmoid, softplus};
use crate::backend::{Threads, abi};
use crate::cpu::isa::Lanes;
use crate::cpu::kernels::norm::dot;
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::quant::zeroed;

pub unsafe fn run_decay_gate(gate: &abi::DecayGate, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (count, heads) = (gate.rows as usize * gate.heads as usize, gate.heads as usize);
    let [decays, rates] = [gate.decay_input, gate.rate_input].map(|address| Array::new(address, gate.type_));
    let [biases, scales] = [gate.biases, gate.scales].map(|address| Array::new(address, abi::F32));
    schedule::run(
        threads,
        Grid::of_units(count, count * 16 * ELEMENT_COST),
        || Ok(()),
        |(), _, units| {
            // SAFETY: the caller's promise, and each unit is one thread's.
            with_lanes!(variant, v => unsafe {
                for index in units {
                    if let Some(output) = Array::optional(gate.decay, gate.type_) {
                        let decay = scales.get(index % heads) * softplus(decays.get(index) + biases.get(index % heads));
                        output.skip(index).write(v, 1, &[decay]);
                    }
                    if let Some(output) = Array::optional(gate.rate, gate.type_) {
                        output.skip(index).write(v, 1, &[sigmoid(rates.get(index))]);
                    }
                }
            });
        },
    )
}

/// A unit of work is a group.
pub unsafe fn run_norm(norm: &abi::GatedNorm, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let (groups, width) = (norm.rows as usize * norm.groups as usize, norm.width as usize);
    let grid = Grid::of_units(groups, groups * width * 2 * ELEMENT_COST);
    schedule::run(
        threads,
        grid,
        || zeroed(2 * width),
        |buffer, _, units| {
            with_lanes!(variant, v => for group in units {
                // SAFETY: the caller's promise, and each unit is one thread's.
                unsafe { normalize(v, norm, group, buffer) };
            });
        },
    )
}

#[inline(always)]
unsafe fn normalize<V: Lanes>(v: V, norm: &abi::GatedNorm, group: usize, buffer: &mut [f32]) {
    let (groups, width) = (norm.groups as usize, norm.width as usize);
    let (values, others) = buffer.split_at_mut(width);
    let gate_at = group / groups * norm.gate.stride as usize + group % groups * width;
    // SAFETY: the caller's promise.
    unsafe {
        Array::new(norm.input, norm.type_).skip(group * width).read(v, 1, values);
        if let Some(gain) = Array::optional(norm.gain, norm.type_) {
            let factor = (dot(v, values, values) / width as f32 + norm.epsilon).sqrt().recip();
            gain.read(v, 1, others);
            values.iter_mut().zip(&*others).for_each(|(value, gain)| *value *= factor * gain);
        }
        Array::new(norm.gate.data, norm.type_).skip(gate_at).read(v, 1, others);
        for (value, &gate) in values.iter_mut().zip(&*others) {
            *value *= sigmoid(gate) * if norm.sigmoid != 0 { 1.0 } else { gate };
        }
        Array::new(norm.output, norm.type_).skip(group * width).write(v, 1, values);
    }
}
