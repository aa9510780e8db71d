//! One face for the CPU's and the GPUs' operators. Their inputs are the activations, then any logits and router weights.
#![allow(unsafe_code, reason = "a device's tensors are addresses")]

use super::checked::Checked;
use crate::error::{Error, Result};
use crate::gpu::{Device, Pointer};
use crate::{cpu, gpu};

pub const MISPLACED: &str = "ONNX Runtime has placed a tensor on another device than the node";
/// The warning for a GPU's node that [`super::needs_cpu`].
pub const ON_CPU: &str = "f32 nodes with accuracy_level=1 run on the CPU, since a GPU's tensor cores round f32; \
                          the option accuracy_level=0 keeps them on the GPU";

#[derive(Clone, Copy)]
pub enum Target {
    Cpu,
    Gpu(&'static Device),
}

pub(super) enum Backend {
    CpuDense(cpu::Dense),
    CpuMoe(cpu::Moe),
    GpuDense(&'static Device, gpu::Dense),
    GpuMoe(&'static Device, gpu::Moe),
}

impl Backend {
    pub fn new(checked: &Checked, target: Target, forced: &[String]) -> Result<Self> {
        Ok(match (checked, target) {
            (Checked::Dense(problem, weights), Target::Cpu) => {
                Self::CpuDense(cpu::Dense::new(*problem, weights, forced)?)
            }
            (Checked::Dense(problem, weights), Target::Gpu(device)) => {
                Self::GpuDense(device, gpu::Dense::new(device, *problem, weights, forced)?)
            }
            (Checked::Moe(problem, fc1, fc2), Target::Cpu) => Self::CpuMoe(cpu::Moe::new(*problem, fc1, fc2, forced)?),
            (Checked::Moe(problem, fc1, fc2), Target::Gpu(device)) => {
                Self::GpuMoe(device, gpu::Moe::new(device, *problem, fc1, fc2, forced)?)
            }
        })
    }

    pub fn weight_bytes(&self) -> usize {
        match self {
            Self::CpuDense(dense) => dense.weight_bytes(),
            Self::CpuMoe(moe) => moe.weight_bytes(),
            Self::GpuDense(_, dense) => dense.weight_bytes(),
            Self::GpuMoe(_, moe) => moe.weight_bytes(),
        }
    }

    /// For tensors in the host's memory. A GPU gets copies, and is waited for.
    ///
    /// # Safety
    /// The tensors have `rows` rows of the problem's widths.
    pub unsafe fn run_on_host(&self, host: &cpu::Context, rows: usize, inputs: &[&[u8]], y: &mut [u8]) -> Result<()> {
        match self {
            Self::CpuDense(dense) => dense.run(host, rows, inputs[0], y),
            Self::CpuMoe(moe) => moe.run(host, rows, inputs[0], inputs[1], inputs.get(2).copied(), y),
            Self::GpuDense(device, _) | Self::GpuMoe(device, _) => {
                // SAFETY: the copies have the sizes that the caller promises.
                gpu::relay(device, inputs, y, |stream, x, y| unsafe {
                    self.enqueue(&gpu::Context { stream, log: host.log }, rows, x, y)
                })
            }
        }
    }

    /// For tensors on a GPU.
    ///
    /// # Safety
    /// As [`gpu::Dense::run`] and [`gpu::Moe::run`].
    pub unsafe fn enqueue(&self, context: &gpu::Context, rows: usize, inputs: &[Pointer], y: Pointer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::CpuDense(_) | Self::CpuMoe(_) => Err(Error::Runtime(MISPLACED.into())),
                Self::GpuDense(_, dense) => dense.run(context, rows, inputs[0], y),
                Self::GpuMoe(_, moe) => moe.run(context, rows, inputs[0], inputs[1], inputs.get(2).copied(), y),
            }
        }
    }
}
