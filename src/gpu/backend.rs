//! A GPU as a program's back end.

use std::ptr;
use std::sync::{Arc, OnceLock};

use super::executable::GpuExecutable;
use super::pinned::Pinned;
use super::placement::Placed;
use super::pool_guard::PoolGuard;
use super::relay::OnHost;
use super::slabs::Stock;
use super::{Allocation, Dense, Device, Moe, self_check};
use crate::backend::{
    Backend, Buffer, Compiling, Context, Executable, Launch, Layer, LayerSpec, Limits, Packing, Pointer, Transfer, abi,
};
use crate::cpu::Cpu;
use crate::error::Result;

const LARGE_BYTES: usize = 16 << 20;

pub struct Gpu {
    pub(super) device: &'static Device,
    /// A provider's session has it from before its first weight loads.
    pub(super) placed: OnceLock<Placed>,
    _pool_guard: Arc<PoolGuard>,
}

impl Gpu {
    pub fn new(device: &'static Device) -> Self {
        Self { device, placed: OnceLock::new(), _pool_guard: PoolGuard::of(device) }
    }

    pub const fn limits_with(multiprocessors: usize) -> Limits {
        Limits {
            host_memory: false,
            exact_f32: false,
            max_head_dim: abi::MAX_HEAD_DIM as usize,
            // The norm's launch gives four logits a block. That pays while all blocks run at once.
            max_fused_logits: 8 * multiprocessors,
        }
    }

    /// Runs a layer's self-check while memory is still free. A failure shows as the layer is packed.
    pub fn check_early(&self, spec: &LayerSpec) {
        let _ = self_check::require_layer(self, spec);
    }

    fn stock(&self) -> Option<&Arc<Stock>> {
        self.placed.get()?.stock.as_ref()
    }

    /// For the self-check itself.
    pub(super) fn pack_unchecked(&self, spec: &LayerSpec, packing: Packing) -> Result<Arc<dyn Layer>> {
        let Packing { finish, forced, .. } = packing;
        Ok(match spec {
            LayerSpec::Dense(problem, weights) => {
                Arc::new(Dense::finished(self.device, *problem, weights, finish, forced)?)
            }
            LayerSpec::Moe(problem, fc1, fc2) => {
                Arc::new(Moe::new(self.device, *problem, [fc1, fc2], finish.factor, forced)?)
            }
        })
    }
}

impl Backend for Gpu {
    fn limits(&self) -> Limits {
        Self::limits_with(self.device.machine().multiprocessors)
    }

    fn require_kernels(&self) -> Result<()> {
        self_check::require_kernels(self)
    }

    fn pack(&self, spec: &LayerSpec, packing: Packing) -> Result<Arc<dyn Layer>> {
        if packing.exact_f32 {
            return Ok(Arc::new(OnHost::new(self.device, Cpu.pack(spec, packing)?, spec)));
        }
        self_check::require_layer(self, spec)?;
        let _serving = self.stock().map(Stock::serve);
        let split = self.placed.get().map_or(Ok(None), |placed| placed.split(self.device, spec, packing))?;
        split.map_or_else(|| self.pack_unchecked(spec, packing), Ok)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        // The pool would round it up, and keep it once it is outgrown.
        if bytes >= LARGE_BYTES && self.stock().is_some() {
            return Ok(Box::new(Allocation::new(self.device, bytes)?));
        }
        Ok(Box::new(Pooled::new(self.device, bytes)?))
    }

    fn constant(&self, bytes: &[u8]) -> Result<Box<dyn Buffer>> {
        if let Some(share) = self.stock().and_then(|stock| stock.take(bytes.len().max(1))) {
            share.upload(0, bytes)?;
            return Ok(Box::new(share));
        }
        let memory = Allocation::new(self.device, bytes.len().max(1))?;
        memory.upload(0, bytes)?;
        Ok(Box::new(memory))
    }

    fn table(&self, bytes: &[u8]) -> Result<Box<dyn Buffer>> {
        if !self.placed.get().is_some_and(|placed| placed.tables_on_host) {
            return self.constant(bytes);
        }
        let memory = Pinned::new(self.device, bytes.len())?;
        // SAFETY: the pages are new, and have room.
        unsafe { ptr::copy(bytes.as_ptr(), ptr::with_exposed_provenance_mut(memory.pointer().0), bytes.len()) };
        Ok(Box::new(memory))
    }

    unsafe fn transfer(&self, context: &Context, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.copy_and_wait(context.stream, transfers) }
    }

    fn compile(&self, launches: Vec<Launch>, compiling: Compiling) -> Result<Box<dyn Executable>> {
        Ok(Box::new(GpuExecutable::new(self, launches, compiling)?))
    }

    fn publish(&self, context: &Context, address: Pointer) -> Result<()> {
        // SAFETY: a context's stream is the device's.
        unsafe { self.device.readback.publish(self.device, context.stream, address) }
    }

    /// Only the order of the device's own stream makes it safe to use the pool's blocks again.
    fn fence(&self, context: &Context) -> Result<()> {
        if context.stream == self.device.stream()? {
            return Ok(());
        }
        // SAFETY: a context's stream is the device's.
        unsafe { self.device.synchronize(context.stream) }
    }
}

impl Buffer for Allocation {
    fn pointer(&self) -> Pointer {
        self.pointer()
    }
}

/// A block of the device's pool, which gets it back when this is dropped.
pub struct Pooled {
    device: &'static Device,
    pointer: Pointer,
}

impl Pooled {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        Ok(Self { device, pointer: device.allocate(bytes)? })
    }
}

impl Buffer for Pooled {
    fn pointer(&self) -> Pointer {
        self.pointer
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.device.free(self.pointer);
    }
}
