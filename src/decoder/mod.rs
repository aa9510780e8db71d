//! Keeps a decoder on the GPU: finds the regions of a graph that we can run whole, fuses their nodes, and runs them.
//! See `docs/decoder.md`.

mod arena;
mod fuse;
mod graph;
mod ops;
mod partition;
mod program;
mod replay;
pub mod self_check;
mod step;
mod task;
#[cfg(test)]
mod tests;

pub use graph::{Graph, Id, Node, Value};
pub use ops::is_known;
pub use partition::{Claims, partition};
pub use program::Program;
