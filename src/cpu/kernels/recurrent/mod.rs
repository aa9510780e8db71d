//! The kernels of `nibble_recurrent.h`.

mod chunks;
mod convolution;
mod gates;
mod head;
mod sequence;
mod steps;

use half::{bf16, f16};

use super::launch;
use crate::backend::{Kernel, Pointer, Threads, abi, float_of_code};
use crate::cpu::activation::{exp, sigmoid};
use crate::cpu::convert::{narrow, widen};
use crate::cpu::isa::Lanes;
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::variant::Variant;
use crate::error::Result;
use crate::float::Float;

pub unsafe fn run(kernel: &dyn Kernel, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match kernel.name() {
            "convolution" => convolution::run(launch(kernel), threads, variant),
            "decay_gate" => gates::run_decay_gate(launch(kernel), threads, variant),
            "gated_norm" => gates::run_norm(launch(kernel), threads, variant),
            _ => run_recurrence(launch(kernel), threads, variant),
        }
    }
}

unsafe fn run_recurrence(r: &abi::Recurrence, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if r.convolution.table != Pointer::NULL {
            convolution::run(&r.convolution, threads, variant)?;
        }
        let sequences = sequence::all(&r.packing, r.batch, r.tokens);
        let width = r.heads as usize * r.value_size as usize;
        sequence::clear_padding(&sequences, r.tokens, Array::new(r.output, r.type_), width);
        // Each sequence's own sizes choose its method, so its bits do not depend on the others.
        let (few, many): (Vec<_>, _) = sequences.into_iter().partition(|sequence| steps::suits(r, sequence));
        if !few.is_empty() {
            steps::run(r, &few, threads, variant)?;
        }
        if !many.is_empty() {
            chunks::run(r, &many, threads, variant)?;
        }
        if r.norm.gate.data != Pointer::NULL { gates::run_norm(&r.norm, threads, variant) } else { Ok(()) }
    }
}

/// Floats of one of the header's types, from some element on. An access is unsafe unless the array has those elements.
#[derive(Clone, Copy)]
struct Array {
    address: Pointer,
    code: i32,
}

impl Array {
    #[inline(always)]
    fn new(address: Pointer, code: i32) -> Self {
        Self { address, code }
    }

    /// `None` for a null address.
    #[inline(always)]
    fn optional(address: Pointer, code: i32) -> Option<Self> {
        (address != Pointer::NULL).then_some(Self { address, code })
    }

    /// One token's row.
    #[inline(always)]
    fn row(array: abi::ByToken, code: i32, row: usize) -> Option<Self> {
        Some(Self::optional(array.data, code)?.skip(row * array.stride as usize))
    }

    #[inline(always)]
    fn bytes_of(self, count: usize) -> usize {
        count * float_of_code(self.code).bytes()
    }

    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        Self { address: self.address.at(self.bytes_of(count)), ..self }
    }

    #[inline(always)]
    unsafe fn get(self, index: usize) -> f32 {
        // SAFETY: the caller's promise.
        let bytes = unsafe { bytes(self.skip(index).address, self.bytes_of(1)) };
        match float_of_code(self.code) {
            Float::F32 => bytemuck::pod_read_unaligned(bytes),
            Float::F16 => f16::from_bits(bytemuck::pod_read_unaligned(bytes)).to_f32(),
            Float::Bf16 => bf16::from_bits(bytemuck::pod_read_unaligned(bytes)).to_f32(),
        }
    }

    /// Fills `out` with elements that lie `step` apart.
    #[inline(always)]
    unsafe fn read<V: Lanes>(self, v: V, step: usize, out: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match step {
                1 => widen(v, float_of_code(self.code), bytes(self.address, self.bytes_of(out.len())), out),
                _ => self.read_apart(step, out),
            }
        }
    }

    unsafe fn read_apart(self, step: usize, out: &mut [f32]) {
        for (index, out) in out.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *out = unsafe { self.get(index * step) };
        }
    }

    /// Likewise the other way. Nothing else may touch those elements meanwhile.
    #[inline(always)]
    unsafe fn write<V: Lanes>(self, v: V, step: usize, values: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match step {
                1 => narrow(v, float_of_code(self.code), values, bytes_mut(self.address, self.bytes_of(values.len()))),
                _ => self.write_apart(step, values),
            }
        }
    }

    unsafe fn write_apart(self, step: usize, values: &[f32]) {
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: the caller's promise.
            let out = unsafe { bytes_mut(self.skip(index * step).address, self.bytes_of(1)) };
            match float_of_code(self.code) {
                Float::F32 => out.copy_from_slice(&value.to_le_bytes()),
                Float::F16 => out.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                Float::Bf16 => out.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + exp(-x.abs()).ln_1p()
}
