//! The CPU back end: vector kernels, chosen at run time, on the host's thread pool. See `docs/cpu.md`.
// Some fields are read by the vector kernels alone.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod activation;
mod dense;
mod disjoint;
mod moe;
mod portable;
mod routing;
mod rows;
mod schedule;
#[cfg(test)]
mod tests;
mod tile;
mod variant;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use dense::Dense;
pub use moe::Moe;
pub use variant::variant_names;

use crate::error::{Error, Result};
use crate::float::Float;

/// A thread pool of unknown size.
pub trait Threads: Sync {
    /// Calls `task` with every index below `tasks`. They may run one after another, so none may wait for another.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()>;
}

pub struct Context<'a> {
    pub threads: &'a dyn Threads,
    /// Gets one line per choice of kernel.
    pub log: Option<&'a dyn Fn(&str)>,
}

fn check_size(name: &str, bytes: &[u8], rows: usize, width: usize, float: Float) -> Result<()> {
    if rows.checked_mul(width * float.bytes()) == Some(bytes.len()) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} has {} bytes, expected {rows} x {width} of {float:?}", bytes.len())))
}
