//! Decides from a model's shapes which weights a GPU holds, and which stay in the host's memory.

mod choice;
mod demand;
mod host_memory;
mod placed;
mod report;
#[cfg(test)]
mod tests;

pub use choice::{Placement, Supply};
pub use demand::Demand;
pub use host_memory::host_free_bytes;
pub(super) use placed::Placed;
pub use report::{forget_latest, latest};
