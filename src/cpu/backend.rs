//! The CPU as a program's back end.
#![allow(unsafe_code, reason = "tensors are addresses")]

use std::sync::Arc;

use memmap2::MmapMut;

use super::memory::{bytes, bytes_mut};
use super::variant::{self, Variant};
use super::{Dense, Moe, kernels, team};
use crate::backend::{
    Backend, Buffer, Compiling, Context, Executable, Launch, Layer, LayerSpec, Limits, Packing, Pointer, Transfer, Work,
};
use crate::error::Result;
use crate::quant::cpu::map;

pub struct Cpu;

impl Backend for Cpu {
    fn limits(&self) -> Limits {
        // A GEMM would round a router's logits differently, so a token's experts would depend on the number of rows.
        Limits { host_memory: true, exact_f32: true, max_head_dim: kernels::MAX_HEAD_DIM, max_fused_logits: usize::MAX }
    }

    fn require_kernels(&self) -> Result<()> {
        Ok(())
    }

    fn pack(&self, spec: &LayerSpec, packing: Packing) -> Result<Arc<dyn Layer>> {
        let Packing { finish, forced, .. } = packing;
        Ok(match spec {
            LayerSpec::Dense(problem, weights) => Arc::new(Dense::finished(*problem, weights, finish, forced)?),
            LayerSpec::Moe(problem, fc1, fc2) => {
                let mut moe = Moe::new(*problem, fc1, fc2, forced)?;
                moe.factor = finish.factor;
                Arc::new(moe)
            }
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Mapped::new(map(bytes.max(1))?)))
    }

    fn constant(&self, bytes: &[u8]) -> Result<Box<dyn Buffer>> {
        let mut memory = map(bytes.len().max(1))?;
        memory[..bytes.len()].copy_from_slice(bytes);
        Ok(Box::new(Mapped::new(memory)))
    }

    unsafe fn transfer(&self, _: &Context, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        transfers.iter().for_each(|transfer| unsafe { copy(transfer) });
        Ok(())
    }

    fn compile(&self, launches: Vec<Launch>, compiling: Compiling) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CpuExecutable { launches, variant: variant::choose(compiling.forced) }))
    }
}

/// # Safety
/// As [`Backend::transfer`].
unsafe fn copy(transfer: &Transfer) {
    // SAFETY: the caller's promise.
    unsafe { bytes_mut(transfer.to, transfer.bytes).copy_from_slice(bytes(transfer.from, transfer.bytes)) }
}

struct Mapped {
    pointer: Pointer,
    _memory: MmapMut,
}

impl Mapped {
    fn new(mut memory: MmapMut) -> Self {
        Self { pointer: Pointer::of(&raw mut memory[..]), _memory: memory }
    }
}

impl Buffer for Mapped {
    fn pointer(&self) -> Pointer {
        self.pointer
    }
}

struct CpuExecutable {
    launches: Vec<Launch>,
    variant: &'static Variant,
}

impl CpuExecutable {
    /// # Safety
    /// As [`Executable::submit`].
    unsafe fn run(&self, context: &Context) -> Result<()> {
        self.launches.iter().try_for_each(|launch| {
            // SAFETY: the caller's promise.
            launch.labelled(context, |context| unsafe {
                match &launch.work {
                    Work::Layer { layer, rows, inputs, output } => layer.launch(context, *rows, *inputs, *output),
                    Work::Kernel(kernel) => kernels::run(&**kernel, context.threads, self.variant),
                    Work::Copy(transfer) => Cpu.transfer(context, &[*transfer]),
                }
            })
        })
    }
}

impl Executable for CpuExecutable {
    unsafe fn submit(&mut self, context: &Context) -> Result<&'static str> {
        // SAFETY: the caller's promise.
        let run = |context: &Context| unsafe { self.run(context) };
        // A launch of its own wakes the pool only if it is large enough.
        if self.launches.len() <= 1 {
            return run(context).map(|()| "direct");
        }
        team::lead(context.threads, |team| run(&Context { threads: team, ..*context })).map(|()| "direct")
    }
}
