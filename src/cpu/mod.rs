//! The CPU back end: vector kernels, chosen at run time, on the host's thread pool. See `docs/cpu.md`.
// Elsewhere only the portable kernels run.
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused))]

mod activation;
mod ahead;
mod backend;
mod convert;
mod crew;
mod dense;
mod disjoint;
mod experts;
mod gemm;
mod isa;
mod kernels;
mod memory;
mod moe;
mod rates;
mod round;
mod routing;
mod rows;
mod schedule;
mod team;
#[cfg(test)]
mod tests;
mod tile;
mod variant;

pub use backend::Cpu;
pub use crew::{Crew, default_threads};
pub use dense::Dense;
pub use experts::{Answer, Experts};
pub use moe::Moe;
pub use rates::Rates;
pub use team::lead;
pub use variant::variant_names;

use crate::backend::{Context, Threads};
use crate::error::{Error, Result};
use crate::float::Float;

fn check_size(name: &str, bytes: &[u8], rows: usize, width: usize, float: Float) -> Result<()> {
    if rows.checked_mul(width * float.bytes()) == Some(bytes.len()) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} has {} bytes, expected {rows} x {width} of {float:?}", bytes.len())))
}
