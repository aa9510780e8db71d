//! Finds the regions of a graph that a back end can run whole, fuses their nodes, and runs them. A quantized node
//! outside any region is a program of one task. See `docs/decoder.md`.

mod constants;
mod draft;
mod fuse;
mod graph;
mod omitted;
mod partition;
mod plans;
mod products;
mod region;
mod single;
mod survey;
#[cfg(test)]
mod tests;

pub use constants::Storage;
pub use graph::{Graph, Value, Vertex};
pub use partition::{Claims, Reach, partition};
pub use region::Program;
pub use single::Single;
pub use survey::{Holding, survey};

pub use crate::ops::planner::{Call, Id};
