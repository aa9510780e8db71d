//! Host memory that the device reads and writes too.
//!
//! It is the plugin's own, not the driver's, so it outlives the driver's shutdown in a process that exits in mid-step.

use memmap2::MmapMut;

use super::{Device, Pointer};
use crate::backend::Buffer;
use crate::error::Result;
use crate::quant::cpu::map;
use crate::quant::cpu_host::PAGE;

/// Keeps someone else's pages pinned.
pub struct Pin {
    device: &'static Device,
    pub pointer: Pointer,
}

impl Pin {
    /// # Safety
    /// `pages` outlive the pin, and begin at a page of which nothing else is pinned.
    pub unsafe fn new(device: &'static Device, pages: *const [u8]) -> Result<Self> {
        let (pointer, bytes) = (Pointer::of(pages), pages.len());
        // SAFETY: the caller's promise.
        let status = unsafe { (device.library.streams()?.pin)(device.index() as i32, pointer, bytes) };
        device.library.check(status).map_err(|error| error.within(format_args!("{bytes} bytes of RAM")))?;
        Ok(Self { device, pointer })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(library) = self.device.library.streams() {
            // SAFETY: the pin is ours. This fails only once the device or the process is going down.
            unsafe { (library.unpin)(self.device.index() as i32, self.pointer) };
        }
    }
}

/// Pinned pages of its own, which start as zeros.
pub struct Pinned {
    pin: Pin,
    memory: MmapMut,
}

impl Pinned {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        let mut memory = map(bytes.next_multiple_of(PAGE))?;
        // SAFETY: a mapping has its pages to itself, and the pin is dropped first.
        Ok(Self { pin: unsafe { Pin::new(device, &raw mut memory[..]) }?, memory })
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }
}

impl Buffer for Pinned {
    fn pointer(&self) -> Pointer {
        self.pin.pointer
    }
}
