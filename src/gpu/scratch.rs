//! Memory between the launches of one run.
//!
//! Operators share blocks, but only on one stream, whose order keeps their runs apart. An operator keeps every block
//! that it has used, since a captured CUDA graph may hold the address. No graph is captured on the device's own
//! stream, so where memory is tight, that stream's blocks are the device's, and go when they are outgrown.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{Allocation, Device};
use super::{Pointer, Stream, lock};
use crate::error::{Error, Result};
use crate::gpu::plan::scratch::{SMALLEST_BLOCK, block_bytes};

/// The most by which one of the device's own blocks is larger than was asked for.
pub const MAX_SLACK: usize = 8 << 20;

struct Block {
    memory: Allocation,
    stream: Stream,
    /// Set while a thread is enqueueing a run that uses the block.
    taken: AtomicBool,
}

impl Block {
    fn try_take(&self, stream: Stream, bytes: usize) -> bool {
        self.stream == stream && self.memory.bytes() >= bytes && !self.taken.swap(true, Ordering::Acquire)
    }
}

/// The blocks of all operators on a device.
#[derive(Default)]
pub struct SharedBlocks {
    of_operators: Mutex<Vec<Weak<Block>>>,
    own: Mutex<Vec<Arc<Block>>>,
}

impl SharedBlocks {
    /// Frees the device's own.
    pub fn release(&self) {
        lock(&self.own).clear();
    }

    fn take_own(&self, device: &'static Device, stream: Stream, bytes: usize) -> Result<Arc<Block>> {
        let mut blocks = lock(&self.own);
        if let Some(block) = blocks.iter().find(|block| block.try_take(stream, bytes)) {
            return Ok(Arc::clone(block));
        }
        blocks.retain(|block| block.taken.load(Ordering::Acquire));
        let memory = match Allocation::new(device, (bytes + MAX_SLACK.min(bytes / 8)).max(SMALLEST_BLOCK)) {
            Err(Error::OutOfMemory(_)) => Allocation::new(device, bytes.max(1)),
            other => other,
        }?;
        let block = Arc::new(Block { memory, stream, taken: AtomicBool::new(true) });
        blocks.push(Arc::clone(&block));
        Ok(block)
    }

    fn take(&self, device: &'static Device, stream: Stream, bytes: usize) -> Result<Arc<Block>> {
        let mut blocks = lock(&self.of_operators);
        blocks.retain(|block| block.strong_count() > 0);
        if let Some(block) = blocks.iter().filter_map(Weak::upgrade).find(|block| block.try_take(stream, bytes)) {
            return Ok(block);
        }
        let sizes = blocks.iter().filter_map(Weak::upgrade).filter(|block| block.stream == stream);
        let outgrown = sizes.map(|block| block.memory.bytes()).filter(|&size| size < bytes).max();
        let memory = Allocation::new(device, block_bytes(bytes, outgrown))?;
        let block = Arc::new(Block { memory, stream, taken: AtomicBool::new(true) });
        blocks.push(Arc::downgrade(&block));
        Ok(block)
    }
}

/// The blocks that one operator has used.
#[derive(Default)]
pub struct Scratch(Mutex<Vec<Arc<Block>>>);

impl Scratch {
    /// At least `bytes`, for launches on `stream` that are all enqueued before the lease is dropped.
    pub fn lease(&self, device: &'static Device, stream: Stream, bytes: usize) -> Result<Lease> {
        let mut used = lock(&self.0);
        if let Some(block) = used.iter().find(|block| block.try_take(stream, bytes)) {
            return Ok(Lease(Arc::clone(block)));
        }
        let is_tight = lock(&device.pool).ledger.is_tight();
        if is_tight && stream == device.stream()? {
            return device.scratch_blocks.take_own(device, stream, bytes).map(Lease);
        }
        let block = device.scratch_blocks.take(device, stream, bytes)?;
        // Another thread may have released one of ours since the search above.
        if !used.iter().any(|ours| Arc::ptr_eq(ours, &block)) {
            used.push(Arc::clone(&block));
        }
        Ok(Lease(block))
    }
}

pub struct Lease(Arc<Block>);

impl Lease {
    pub fn pointer(&self) -> Pointer {
        self.0.memory.pointer()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.taken.store(false, Ordering::Release);
    }
}
