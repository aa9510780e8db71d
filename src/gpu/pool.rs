//! Device memory: a cache of freed blocks in front of the driver, whose own calls are slow and wait for the device.

use std::collections::HashMap;

use super::Pointer;
use super::ledger::Ledger;
use crate::error::{Error, Result};

/// The driver's alignment, and so the smallest block.
const SMALLEST_BLOCK: usize = 256;
/// Block sizes per doubling: rounding up wastes less than one part in this many.
const SIZES_PER_DOUBLING: usize = 8;
/// How much more than the pool's busiest moment needed may stay cached when the pool grows.
const SPARE_BYTES: usize = 64 << 20;

pub trait Driver {
    fn allocate(&self, bytes: usize) -> Result<Pointer>;
    /// Waits for the device first.
    fn free(&self, pointer: Pointer);
}

/// Bytes of device memory, of tensors, weights and scratch together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryStats {
    pub in_use: usize,
    /// Held from the driver: in use or cached.
    pub reserved: usize,
    pub peak_reserved: usize,
}

#[derive(Clone, Copy)]
struct Block {
    pointer: Pointer,
    bytes: usize,
}

pub struct Pool<D> {
    driver: D,
    pub ledger: Ledger,
    /// While a CUDA graph is being recorded: what has been freed, which the driver gets only afterwards.
    owed: Option<Vec<Block>>,
    /// The sizes of the pooled blocks that are in use.
    lent: HashMap<Pointer, usize>,
    lent_bytes: usize,
    peak_lent_bytes: usize,
    /// The longest unused first.
    cached: Vec<Block>,
    cached_bytes: usize,
    reserved: usize,
    peak_reserved: usize,
}

impl<D: Driver> Pool<D> {
    pub fn new(driver: D, ledger: Ledger) -> Self {
        Self {
            driver,
            ledger,
            owed: None,
            lent: HashMap::new(),
            lent_bytes: 0,
            peak_lent_bytes: 0,
            cached: Vec::new(),
            cached_bytes: 0,
            reserved: 0,
            peak_reserved: 0,
        }
    }

    /// Never null, even for no bytes.
    pub fn allocate(&mut self, bytes: usize) -> Result<Pointer> {
        let size = block_size(bytes).ok_or_else(|| self.exhausted(bytes, "the size overflows"))?;
        let block = match self.take_cached(size) {
            Some(block) => block,
            None => {
                self.evict_down_to(self.peak_lent_bytes + SPARE_BYTES);
                Block { pointer: self.allocate_exact(size)?, bytes: size }
            }
        };
        self.lent.insert(block.pointer, block.bytes);
        self.lent_bytes += block.bytes;
        self.peak_lent_bytes = self.peak_lent_bytes.max(self.lent_bytes);
        Ok(block.pointer)
    }

    /// Does nothing for a pointer that is not lent out, such as null.
    pub fn free(&mut self, pointer: Pointer) {
        if let Some(bytes) = self.lent.remove(&pointer) {
            self.lent_bytes -= bytes;
            self.cached_bytes += bytes;
            self.cached.push(Block { pointer, bytes });
        }
    }

    /// Straight from the driver, for memory that lives long; goes back through `free_exact`.
    pub fn allocate_exact(&mut self, bytes: usize) -> Result<Pointer> {
        let mut result = self.ask_driver(bytes);
        if matches!(result, Err(Error::OutOfMemory(_))) && !self.cached.is_empty() {
            self.trim();
            result = self.ask_driver(bytes);
        }
        let pointer = match result {
            Err(Error::OutOfMemory(cause)) => Err(self.exhausted(bytes, &cause)),
            other => other,
        }?;
        self.reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        Ok(pointer)
    }

    fn ask_driver(&mut self, bytes: usize) -> Result<Pointer> {
        self.ledger.admit(bytes)?;
        self.driver.allocate(bytes).inspect(|&pointer| self.ledger.add(pointer, bytes))
    }

    pub fn set_recording(&mut self, is_recording: bool) {
        let owed = std::mem::replace(&mut self.owed, is_recording.then(Vec::new));
        owed.into_iter().flatten().for_each(|Block { pointer, bytes }| self.ledger.remove(pointer, bytes));
    }

    pub fn free_exact(&mut self, pointer: Pointer, bytes: usize) {
        self.driver.free(pointer);
        match &mut self.owed {
            Some(owed) => owed.push(Block { pointer, bytes }),
            None => self.ledger.remove(pointer, bytes),
        }
        self.reserved -= bytes;
    }

    pub fn trim(&mut self) {
        self.evict_down_to(0);
        self.peak_lent_bytes = self.lent_bytes;
    }

    pub fn stats(&self) -> MemoryStats {
        let Self { reserved, peak_reserved, .. } = *self;
        MemoryStats { in_use: reserved - self.cached_bytes, reserved, peak_reserved }
    }

    /// Only a block of the very size is reused: a larger one would be missed by the tensor that it was made for, and
    /// a repeated run would keep calling the driver.
    fn take_cached(&mut self, size: usize) -> Option<Block> {
        let index = self.cached.iter().rposition(|block| block.bytes == size)?;
        self.cached_bytes -= size;
        Some(self.cached.remove(index))
    }

    fn evict_down_to(&mut self, limit: usize) {
        let mut evicted = 0;
        while self.cached_bytes > limit {
            let Block { pointer, bytes } = self.cached[evicted];
            self.free_exact(pointer, bytes);
            self.cached_bytes -= bytes;
            evicted += 1;
        }
        self.cached.drain(..evicted);
    }

    fn exhausted(&self, bytes: usize, cause: &str) -> Error {
        let held = self.reserved;
        Error::OutOfMemory(format!("out of memory on the GPU: {bytes} bytes wanted on top of {held} held ({cause})"))
    }
}

fn block_size(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(1);
    let step = (1 << bytes.ilog2()) / SIZES_PER_DOUBLING;
    bytes.checked_next_multiple_of(step.max(SMALLEST_BLOCK))
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;
    use crate::gpu::ledger::Costs;

    const MIB: usize = 1 << 20;

    /// Keeps books and no memory.
    #[derive(Default)]
    struct Books {
        limit: usize,
        calls: Cell<usize>,
        live: RefCell<HashMap<Pointer, usize>>,
    }

    impl Books {
        fn held(&self) -> usize {
            self.live.borrow().values().sum()
        }
    }

    impl Driver for Books {
        fn allocate(&self, bytes: usize) -> Result<Pointer> {
            self.calls.update(|calls| calls + 1);
            if bytes > self.limit - self.held() {
                return Err(Error::OutOfMemory("full".into()));
            }
            self.live.borrow_mut().insert(Pointer(self.calls.get()), bytes);
            Ok(Pointer(self.calls.get()))
        }

        fn free(&self, pointer: Pointer) {
            self.live.borrow_mut().remove(&pointer).expect("freed twice");
        }
    }

    fn pool(limit: usize) -> Pool<Books> {
        Pool::new(Books { limit, ..Books::default() }, Ledger::new(Costs::NONE, limit))
    }

    fn use_together(pool: &mut Pool<Books>, sizes: &[usize]) {
        let pointers: Vec<_> = sizes.iter().map(|&bytes| pool.allocate(bytes).unwrap()).collect();
        for (pointer, bytes) in pointers.into_iter().zip(sizes) {
            assert!(pool.driver.live.borrow()[&pointer] >= *bytes);
            pool.free(pointer);
        }
    }

    #[test]
    fn a_repeated_run_does_not_call_the_driver() {
        let mut pool = pool(usize::MAX);
        let sizes = [0, 1, 1000, 1000, 3 * MIB + 1, 700 * MIB];
        use_together(&mut pool, &sizes);
        assert_eq!(pool.driver.calls.get(), sizes.len());
        use_together(&mut pool, &sizes);
        assert_eq!(pool.driver.calls.get(), sizes.len());
        assert_eq!(pool.stats().in_use, 0);
    }

    #[test]
    fn growing_sizes_do_not_pile_up() {
        let mut pool = pool(usize::MAX);
        (1..=1024).for_each(|size| use_together(&mut pool, &[size * MIB]));
        assert!(pool.stats().peak_reserved <= 2 * 1024 * MIB + SPARE_BYTES, "{:?}", pool.stats());
        assert_eq!(pool.stats().reserved, pool.driver.held());
        pool.trim();
        assert_eq!((pool.stats().reserved, pool.driver.held()), (0, 0));
    }

    #[test]
    fn a_full_device_costs_the_cache_then_an_error() {
        let mut pool = pool(10 * MIB);
        use_together(&mut pool, &[6 * MIB]);
        let kept = pool.allocate(8 * MIB).unwrap();
        for bytes in [4 * MIB, usize::MAX] {
            assert!(matches!(pool.allocate(bytes), Err(Error::OutOfMemory(_))));
        }
        use_together(&mut pool, &[MIB]);
        pool.free(kept);
        pool.free(kept);
        assert_eq!(pool.stats(), MemoryStats { in_use: 0, reserved: 9 * MIB, peak_reserved: 9 * MIB });
    }

    #[test]
    fn rounding_wastes_less_than_an_eighth() {
        for bytes in (11..40).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]) {
            assert!((bytes..=bytes + bytes / 8).contains(&block_size(bytes).unwrap()), "{bytes}");
        }
    }
}
