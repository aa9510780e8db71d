//! The GPU back end: it plans each run, and a kernel library that is loaded at run time launches it.
#![allow(unsafe_code)]

mod abi;
pub mod decoder;
mod dense;
mod device;
mod gemm;
mod library;
mod moe;
mod pool;
mod pool_guard;
mod recording;
mod relay;
mod rows;
mod scratch;
mod slabs;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use dense::Dense;
pub use device::{Allocation, Device, current_device, devices, is_emulated};
pub use gemm::Finish;
pub use moe::Moe;
pub use pool::MemoryStats;
pub use pool_guard::PoolGuard;
pub use recording::Recording;
pub use relay::{relay, relay_to_host};

pub use crate::plan::Kind;

/// An address that only the kernel library reads or writes through.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pointer(pub usize);

impl Pointer {
    pub const NULL: Self = Self(0);

    pub const fn at(self, offset: usize) -> Self {
        Self(self.0 + offset)
    }
}

/// A stream's handle; 0 is the default stream.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

pub struct Context<'a> {
    /// May be another provider's.
    pub stream: Stream,
    /// Gets one line per choice of kernel.
    pub log: Option<&'a dyn Fn(&str)>,
}

/// A panic in one run must not take the device from every other session.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}

/// A size for a launch. The limits of `problem` and the chunking keep all of them far below 2^31.
fn int(size: usize) -> i32 {
    i32::try_from(size).expect("a launch size fits 32 bits")
}
