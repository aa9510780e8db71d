//! A task while its region loads.

use std::any::Any;

use super::Graph;
use super::products::Sources;
use crate::error::{Error, Result};
use crate::ops::layer::Dequantized;
use crate::ops::planner::Task;
use crate::ops::{self, Loader, Node, Op, Operator, Setup};

pub struct Draft<'a> {
    pub task: Task,
    /// The task's own, then any fused one whose weights it takes in.
    pub nodes: Vec<Node<'a>>,
}

impl<'a> Draft<'a> {
    /// Checks the graph's node at `index`.
    pub fn new(graph: &Graph<'a>, index: usize, setup: Setup) -> Result<Self> {
        let vertex = &graph.vertices[index];
        let node = fit_for_region(graph, index).map_err(|error| error.within(vertex))?;
        let inputs = vertex.inputs.iter().enumerate().map(|(place, id)| id.filter(|_| !node.op.is_weight(place)));
        let mut task = Task {
            label: node.to_string().into(),
            operator: ops::check(&node, setup)?,
            inputs: inputs.collect(),
            outputs: vertex.outputs.clone(),
        };
        task.operator.arrange(&mut task.inputs);
        Ok(Self { task, nodes: vec![node] })
    }

    /// The file's bytes of the weights that the operator takes in.
    pub fn weights<'s>(&'s self, sources: &'s Sources) -> impl Iterator<Item = &'s [u8]> {
        let own = self.nodes.iter().flat_map(Node::weights).filter_map(|(_, weight)| weight.bytes);
        let sources = self.nodes.iter().filter_map(|node| sources.get(&node.output));
        own.chain(sources.flat_map(|source| source.stored()))
    }

    /// Weights that a product has brought are converted only for as long as this takes.
    pub fn load(&mut self, sources: &Sources, loader: &Loader) -> Result<()> {
        let source = |node: &Node| sources.get(&node.output).filter(|_| node.op == Op::MatMulNBits);
        let converted = self.nodes.iter().map(|node| source(node).map(Dequantized::convert).transpose());
        let converted: Vec<_> = converted.collect::<Result<_>>()?;
        let mut nodes = self.nodes.clone();
        for (node, converted) in nodes.iter_mut().zip(&converted) {
            if let Some(source) = source(node) {
                node.inputs[1..4].clone_from_slice(&source.inputs(converted.as_ref()));
            }
        }
        self.task.operator.load(&nodes, loader)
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

fn fit_for_region<'a>(graph: &Graph<'a>, index: usize) -> Result<Node<'a>> {
    let vertex = &graph.vertices[index];
    graph.expect_unreplaced(vertex.inputs.iter().flatten().copied())?;
    let node = graph.node(vertex).ok_or_else(|| Error::Unsupported("we have no kernel for this operator".into()))?;
    node.op.expect_version(vertex.version)?;
    for (place, name) in node.op.inputs().iter().enumerate().filter(|&(place, _)| node.op.is_weight(place)) {
        if vertex.input(place).is_some_and(|id| !graph.values[id].is_constant) {
            return Err(Error::Unsupported(format!("input {name} is not constant")));
        }
    }
    Ok(node)
}
