//! Places the tensors between a plan's launches in one block of memory. Those that are never live together may share.

use crate::backend::Pointer;
use crate::error::{Error, Result};

const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub address: Pointer,
    bytes: usize,
}

pub struct Workspace {
    base: Pointer,
    /// In the order of their addresses, and once for each holder.
    live: Vec<Block>,
    /// Of all that has been used.
    end: usize,
}

impl Workspace {
    pub fn new(base: Pointer) -> Self {
        Self { base, live: Vec::new(), end: base.0 }
    }

    pub fn bytes(&self) -> usize {
        self.end - self.base.0
    }

    /// The first gap that is large enough.
    pub fn take(&mut self, bytes: usize) -> Result<Block> {
        let mut start = self.base.0;
        for block in &self.live {
            if block.address.0.saturating_sub(start) >= bytes.max(1) {
                break;
            }
            start = block.address.0 + block.bytes;
        }
        self.take_at(start, bytes)
    }

    /// Memory that no earlier launch uses, so that it can be filled ahead of them. It is never released.
    pub fn take_unused(&mut self, bytes: usize) -> Result<Pointer> {
        Ok(self.take_at(self.end, bytes)?.address)
    }

    fn take_at(&mut self, start: usize, bytes: usize) -> Result<Block> {
        let size = bytes.max(1).checked_next_multiple_of(ALIGNMENT);
        let end = size.and_then(|size| start.checked_add(size));
        let end = end.ok_or_else(|| Error::OutOfMemory(format!("out of memory for a tensor of {bytes} bytes")))?;
        self.end = self.end.max(end);
        let block = Block { address: Pointer(start), bytes: end - start };
        self.hold(block);
        Ok(block)
    }

    /// Adds a holder.
    pub fn hold(&mut self, block: Block) {
        self.live.insert(self.live.partition_point(|live| live.address.0 < block.address.0), block);
    }

    /// Removes a holder.
    pub fn release(&mut self, block: Block) {
        self.live.remove(self.live.iter().position(|&live| live == block).expect("a block is released once"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_only_once_its_last_holder_has_gone() {
        let mut workspace = Workspace::new(Pointer(1024));
        let [first, second] = [300, 0].map(|bytes| workspace.take(bytes).unwrap());
        assert_eq!([first.address, second.address], [Pointer(1024), Pointer(1536)]);
        workspace.hold(first);
        workspace.release(first);
        assert_eq!(workspace.take(1).unwrap().address, Pointer(1792));
        workspace.release(first);
        assert_eq!(workspace.take_unused(4).unwrap(), Pointer(2048));
        assert_eq!(workspace.take(513).unwrap().address, Pointer(2304));
        assert_eq!(workspace.take(512).unwrap().address, first.address);
        assert_eq!(workspace.bytes(), 2048);
    }
}
