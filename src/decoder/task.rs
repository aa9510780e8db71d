//! A checked node, or several that were fused.

use super::graph::{Graph, Id};
use super::ops::{self, Norm, Operation};
use crate::error::Result;
use crate::gpu::Device;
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

    /// Repacks the task's weights, if it has any.
    pub fn prepare(
        &mut self,
        graph: &Graph,
        options: &Options,
        device: &'static Device,
        log: &dyn Fn(&str),
    ) -> Result<()> {
        let (label, lines) = match &mut self.operation {
            Operation::Layer(layer) => (self.label.clone(), layer.prepare(graph, options, device)),
            Operation::Norm(Norm { router: Some(router), .. }) => {
                (router.label.clone(), router.prepare(graph, options, device))
            }
            _ => return Ok(()),
        };
        lines.map_err(|error| error.within(&label))?.iter().for_each(|line| log(line));
        Ok(())
    }

    pub fn values(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().chain(&self.outputs).flatten().copied()
    }
}
