//! Device memory for weights. The driver hands out whole pages of 2 MiB, which would nearly double a model made of
//! matrices just over 1 MiB, so those that fill their pages badly share an allocation.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use super::{Allocation, Device};
use super::{Pointer, lock};
use crate::backend::Buffer;
use crate::error::{Error, Result};

const PAGE_BYTES: usize = 2 << 20;
/// The driver packs smaller allocations well itself.
const SMALLEST_SHARED: usize = 128 << 10;
const ALIGNMENT: usize = 256;

/// How many arrays of this size an allocation is to hold, for its last page to waste at most a sixteenth of it.
fn copies(bytes: usize) -> usize {
    let fills_well = |copies: &usize| (bytes * copies).next_multiple_of(PAGE_BYTES) * 16 <= bytes * copies * 17;
    if bytes < SMALLEST_SHARED { 1 } else { (1..).find(fills_well).unwrap_or(1) }
}

/// An allocation that has room for `left` more arrays of `bytes`. A model's layers repeat their sizes.
struct Open {
    memory: Weak<Allocation>,
    bytes: usize,
    left: usize,
}

#[derive(Default)]
pub struct Slabs(Mutex<Vec<Open>>);

/// An array's part of an allocation, which is freed with its last part.
pub struct Share {
    memory: Arc<Allocation>,
    offset: usize,
    /// For a stock.
    _life: Option<Arc<()>>,
}

/// One allocation for all of a session's weights, whose sum is known. It wastes nothing.
pub struct Stock {
    memory: Arc<Allocation>,
    /// Where each part ends, and whether it still lives: a self-check's weights come and go during a load.
    parts: Mutex<Vec<(usize, Weak<()>)>>,
}

thread_local!(static SERVING: RefCell<Option<Arc<Stock>>> = RefCell::default());

/// While it lives, this thread's weights go into a stock, as far as they fit.
pub struct Serving(());

impl Stock {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { memory: Arc::new(Allocation::new(device, bytes)?), parts: Mutex::default() }))
    }

    pub fn serve(self: &Arc<Self>) -> Serving {
        SERVING.set(Some(Arc::clone(self)));
        Serving(())
    }

    pub fn take(&self, bytes: usize) -> Option<Share> {
        let (mut parts, life) = (lock(&self.parts), Arc::default());
        while parts.pop_if(|(_, life)| life.strong_count() == 0).is_some() {}
        let offset = parts.last().map_or(0, |(end, _)| end.next_multiple_of(ALIGNMENT));
        parts.push((Some(offset + bytes).filter(|&end| end <= self.memory.bytes())?, Arc::downgrade(&life)));
        Some(Share { memory: Arc::clone(&self.memory), offset, _life: Some(life) })
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        SERVING.set(None);
    }
}

impl Slabs {
    pub fn take(&self, device: &'static Device, bytes: usize) -> Result<Share> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        if let Some(share) = SERVING.with_borrow(|stock| stock.as_ref()?.take(bytes)) {
            return Ok(share);
        }
        let mut open = lock(&self.0);
        open.retain(|slab| slab.left > 0 && slab.memory.strong_count() > 0);
        for slab in open.iter_mut().filter(|slab| slab.bytes == bytes) {
            if let Some(memory) = slab.memory.upgrade() {
                let offset = memory.bytes() - slab.left * bytes;
                slab.left -= 1;
                return Ok(Share { memory, offset, _life: None });
            }
        }
        let memory = Arc::new(match Allocation::new(device, bytes * copies(bytes)) {
            Err(Error::OutOfMemory(_)) => Allocation::new(device, bytes),
            other => other,
        }?);
        open.push(Open { memory: Arc::downgrade(&memory), bytes, left: memory.bytes() / bytes - 1 });
        Ok(Share { memory, offset: 0, _life: None })
    }
}

impl Share {
    pub fn pointer(&self) -> Pointer {
        self.memory.pointer().at(self.offset)
    }

    /// Copies `data` to `offset`, and returns once it has arrived.
    pub fn upload(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.memory.upload(self.offset + offset, data)
    }
}

impl Buffer for Share {
    fn pointer(&self) -> Pointer {
        self.pointer()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_wastes_little_and_stays_small() {
        for bytes in (SMALLEST_SHARED..80 << 20).step_by(40_192) {
            let slab = bytes * copies(bytes);
            assert!(slab.next_multiple_of(PAGE_BYTES) as f64 <= 1.0625 * slab as f64, "{bytes}");
            assert!(slab - bytes < 16 * PAGE_BYTES, "{bytes}");
        }
    }
}
