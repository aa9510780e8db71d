//! The GPU back end: it plans each run, and a kernel library that is loaded at run time launches it.
#![allow(unsafe_code)]

mod allocation;
mod attention;
mod backend;
mod dense;
mod device;
mod executable;
mod functions;
mod gemm;
mod ledger;
mod library;
mod mixture;
mod moe;
pub mod offload;
mod overlap;
mod pass;
mod pinned;
pub mod placement;
pub mod plan;
mod pool;
mod pool_guard;
mod readback;
mod recording;
mod recurrent;
mod relay;
mod rows;
mod scratch;
mod self_check;
mod slabs;
#[cfg(test)]
mod tests;
mod token;
mod uploads;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allocation::Allocation;
pub use backend::{Gpu, Pooled};
pub use dense::Dense;
pub use device::{Device, current_device, devices, is_emulated};
pub use moe::Moe;
pub use plan::Kind;
pub use pool::MemoryStats;
pub use recording::Recording;
pub use relay::Relayed;

use crate::backend::{Context, Pointer, Stream, abi};

/// A panic in one run must not take the device from every other session.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A size for a launch. The limits of `problem` and the chunking keep all of them far below 2^31.
fn int(size: usize) -> i32 {
    i32::try_from(size).expect("a launch size fits 32 bits")
}
