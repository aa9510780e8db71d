//! A graph as the model states it, before any check.

use std::fmt;

use super::Id;
use crate::error::{Error, Result};
use crate::ops::{Attributes, Element, Input, Node, Op};

#[derive(Debug, Default)]
pub struct Graph<'a> {
    /// By their ids.
    pub values: Vec<Value<'a>>,
    /// Each comes after those whose outputs it reads.
    pub vertices: Vec<Vertex>,
}

#[derive(Debug)]
pub struct Value<'a> {
    pub name: String,
    /// Until a region is compiled, only integer constants and float zero points have their bytes.
    pub known: Input<'a>,
    pub is_constant: bool,
    /// It is an input of the graph, for which an initializer stands in.
    pub has_default: bool,
    /// The graph gives it to its caller.
    pub is_output: bool,
    /// The session's options give it another value than the file, which only a node that reads it on the host gets.
    pub is_replaced: bool,
}

/// A node of any operator, with its wiring.
#[derive(Debug, Clone, Default)]
pub struct Vertex {
    pub domain: String,
    pub kind: String,
    /// The opset in which the schema last changed.
    pub version: i32,
    pub name: String,
    /// Identifies a node that has no name.
    pub output_name: String,
    /// Read only for the operators that we know.
    pub attributes: Attributes,
    /// `None` is omitted. What the node's subgraphs read comes last.
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Option<Id>>,
    /// Another provider has it.
    pub is_taken: bool,
}

impl fmt::Display for Vertex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "{} node with output '{}'", self.kind, self.output_name),
            name => write!(f, "{} node '{name}'", self.kind),
        }
    }
}

impl Vertex {
    pub fn input(&self, index: usize) -> Option<Id> {
        self.inputs.get(index).copied().flatten()
    }

    /// `None` for an operator that we do not know.
    pub fn op(&self) -> Option<Op> {
        Op::find(&self.domain, &self.kind)
    }

    /// The inputs that are not weights, with their places.
    pub fn operands(&self) -> impl Iterator<Item = (usize, Id)> {
        let op = self.op();
        let present = self.inputs.iter().enumerate().filter_map(|(place, id)| Some((place, (*id)?)));
        present.filter(move |&(place, _)| !op.is_some_and(|op| op.is_weight(place)))
    }

    pub fn is_quantized(&self) -> bool {
        self.op().is_some_and(Op::is_quantized)
    }
}

impl<'a> Value<'a> {
    /// One of which only the name is known.
    pub fn named(name: String) -> Self {
        Self {
            name,
            known: Input { element: Element::Other(0), shape: None, bytes: None },
            is_constant: false,
            has_default: false,
            is_output: false,
            is_replaced: false,
        }
    }

    /// A constant's sizes.
    pub fn fixed_dims(&self) -> Option<Vec<usize>> {
        self.known.shape.as_ref().filter(|_| self.is_constant)?.known()
    }

    /// A constant's bytes, once they are there.
    pub fn bytes(&self) -> &'a [u8] {
        self.known.bytes.unwrap_or_default()
    }
}

impl<'a> Graph<'a> {
    /// Declines a node that would read one of `inputs` from the file or on a device, though the session replaces it.
    pub fn expect_unreplaced(&self, inputs: impl IntoIterator<Item = Id>) -> Result<()> {
        match inputs.into_iter().map(|id| &self.values[id]).find(|value| value.is_replaced) {
            Some(value) => Err(Error::Unsupported(format!("the session's options replace its input {}", value.name))),
            None => Ok(()),
        }
    }

    /// For each value, the node that makes it.
    pub fn makers(&self) -> Vec<Option<usize>> {
        let mut makers = vec![None; self.values.len()];
        for (index, vertex) in self.vertices.iter().enumerate() {
            vertex.outputs.iter().flatten().for_each(|&id| makers[id] = Some(index));
        }
        makers
    }

    /// `None` for an operator that we do not know.
    pub fn node(&self, vertex: &Vertex) -> Option<Node<'a>> {
        Some(Node {
            op: vertex.op()?,
            name: vertex.name.clone(),
            output: vertex.output_name.clone(),
            attributes: vertex.attributes.clone(),
            inputs: vertex.inputs.iter().map(|id| id.map(|id| self.values[id].known.clone())).collect(),
            outputs: vertex.outputs.iter().map(Option::is_some).collect(),
            widened: false,
        })
    }
}
