//! The memory between a region's launches. It outlives a run, so that the next of the same sizes has the same addresses.

use crate::error::Result;
use crate::gpu::{Device, Pointer};

struct Block {
    pointer: Pointer,
    bytes: usize,
    /// The tensors that lie in it.
    holders: usize,
    /// In this run.
    is_used: bool,
}

pub struct Arena {
    pub device: &'static Device,
    blocks: Vec<Block>,
}

impl Arena {
    pub fn new(device: &'static Device) -> Self {
        Self { device, blocks: Vec::new() }
    }

    /// A block with one holder. An `untouched` one has had none in this run, so it can be filled ahead of the launches.
    pub fn take(&mut self, bytes: usize, untouched: bool) -> Result<Pointer> {
        let sizes = bytes..=bytes.saturating_mul(2).max(512);
        let suits =
            |block: &&mut Block| block.holders == 0 && !(untouched && block.is_used) && sizes.contains(&block.bytes);
        if let Some(block) = self.blocks.iter_mut().find(suits) {
            (block.holders, block.is_used) = (1, true);
            return Ok(block.pointer);
        }
        let pointer = self.device.allocate(bytes)?;
        self.blocks.push(Block { pointer, bytes, holders: 1, is_used: true });
        Ok(pointer)
    }

    /// This and [`Self::release`] ignore an address that is not the arena's.
    pub fn hold(&mut self, pointer: Pointer) {
        self.blocks.iter_mut().filter(|block| block.pointer == pointer).for_each(|block| block.holders += 1);
    }

    pub fn release(&mut self, pointer: Pointer) {
        self.blocks.iter_mut().filter(|block| block.pointer == pointer).for_each(|block| block.holders -= 1);
    }

    /// The pool gets back what this run has not used.
    pub fn end_run(&mut self) {
        self.blocks.extract_if(.., |block| !block.is_used).for_each(|block| self.device.free(block.pointer));
        self.blocks.iter_mut().for_each(|block| (block.holders, block.is_used) = (0, false));
    }

    pub fn clear(&mut self) {
        self.blocks.drain(..).for_each(|block| self.device.free(block.pointer));
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.clear();
    }
}
