//! A task while its region loads.

use std::any::Any;

use super::Graph;
use crate::error::{Error, Result};
use crate::ops::planner::Task;
use crate::ops::{self, Node, Operator, Setup, layer};

pub struct Draft<'a> {
    pub task: Task,
    /// The task's own, then any fused one whose weights it takes in.
    pub nodes: Vec<Node<'a>>,
}

impl<'a> Draft<'a> {
    /// Checks the graph's node at `index`.
    pub fn new(graph: &Graph<'a>, index: usize, setup: Setup) -> Result<Self> {
        let vertex = &graph.vertices[index];
        let node = fit_for_region(graph, index, setup).map_err(|error| error.within(vertex))?;
        let inputs = vertex.inputs.iter().enumerate().map(|(place, id)| id.filter(|_| !node.op.is_weight(place)));
        let task = Task {
            label: node.to_string().into(),
            operator: ops::check(&node, setup)?,
            inputs: inputs.collect(),
            outputs: vertex.outputs.clone(),
        };
        Ok(Self { task, nodes: vec![node] })
    }

    /// The bytes of the weights that the operator takes in.
    pub fn weights(&self) -> impl Iterator<Item = &[u8]> {
        self.nodes.iter().flat_map(Node::weights).filter_map(|(_, weight)| weight.bytes)
    }

    /// The operator, if it is a `T`.
    pub fn operator<T: Operator>(&self) -> Option<&T> {
        (&*self.task.operator as &dyn Any).downcast_ref()
    }

    /// Likewise, with the task's own node.
    pub fn parts<T: Operator>(&mut self) -> Option<(&mut T, &mut Node<'a>)> {
        Some(((&mut *self.task.operator as &mut dyn Any).downcast_mut()?, &mut self.nodes[0]))
    }
}

fn fit_for_region<'a>(graph: &Graph<'a>, index: usize, setup: Setup) -> Result<Node<'a>> {
    let vertex = &graph.vertices[index];
    graph.expect_unreplaced(vertex.inputs.iter().flatten().copied())?;
    let node = graph.node(vertex).ok_or_else(|| Error::Unsupported("we have no kernel for this operator".into()))?;
    node.op.expect_version(vertex.version)?;
    for (place, name) in node.op.inputs().iter().enumerate().filter(|&(place, _)| node.op.is_weight(place)) {
        if vertex.input(place).is_some_and(|id| !graph.values[id].is_constant) {
            return Err(Error::Unsupported(format!("input {name} is not constant")));
        }
    }
    if node.op.is_quantized() && layer::needs_exact_f32(&node, setup.options) && !setup.limits.exact_f32 {
        return Err(Error::Unsupported("it runs alone, on the host".into()));
    }
    Ok(node)
}
