//! Device memory that bypasses the pool's cache.

use super::{Device, Pointer, lock};
use crate::backend::Transfer;
use crate::error::Result;

/// Device memory of an exact size that is never cached. Dropping it waits for the device.
pub struct Allocation {
    device: &'static Device,
    pointer: Pointer,
    bytes: usize,
}

impl Allocation {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        Ok(Self { device, pointer: lock(&device.pool).allocate_exact(bytes)?, bytes })
    }

    pub fn pointer(&self) -> Pointer {
        self.pointer
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Copies `data` to `offset`, and returns once it has arrived.
    pub fn upload(&self, offset: usize, data: &[u8]) -> Result<()> {
        assert!(offset + data.len() <= self.bytes, "an upload overruns its allocation");
        let copy = Transfer { to: self.pointer.at(offset), from: Pointer::of(data), bytes: data.len() };
        // SAFETY: the stream is ours, and the range was checked.
        unsafe { self.device.copy_and_wait(self.device.stream()?, &[copy]) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.readback.take(self.pointer);
        lock(&self.device.pool).free_exact(self.pointer, self.bytes);
    }
}
