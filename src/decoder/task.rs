//! A checked node, or several that were fused.

use super::graph::{Graph, Id};
use super::ops::{self, Operation};
use crate::error::Result;
use crate::ops::Options;

pub struct Task {
    /// For errors and the log.
    pub label: String,
    pub operation: Operation,
    /// By their places in the node. Those that the operation has taken in at load are `None`.
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Option<Id>>,
}

impl Task {
    pub fn new(graph: &Graph, index: usize, options: &Options) -> Result<Self> {
        let node = &graph.nodes[index];
        let operation = ops::check(graph, index, options).map_err(|error| error.within(node))?;
        let inputs = node.inputs.iter().enumerate().map(|(place, id)| id.filter(|_| operation.reads(place))).collect();
        Ok(Self { label: node.to_string(), operation, inputs, outputs: node.outputs.clone() })
    }

    pub fn values(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().chain(&self.outputs).flatten().copied()
    }
}
