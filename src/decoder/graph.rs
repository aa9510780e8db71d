//! A graph as the model states it, before any check.

use std::fmt;

use crate::error::{Error, Result};
use crate::ops::{self, Attributes, Element, Input, Op};

/// An index into [`Graph::values`].
pub type Id = usize;

#[derive(Debug, Default)]
pub struct Graph<'a> {
    pub values: Vec<Value<'a>>,
    /// Each comes after those whose outputs it reads.
    pub nodes: Vec<Node>,
}

#[derive(Debug)]
pub struct Value<'a> {
    pub name: String,
    /// Until a region is compiled, only integer constants have their bytes.
    pub known: Input<'a>,
    pub is_constant: bool,
    /// The session's options give it another value than the file, which only a node that reads it on the host gets.
    pub is_replaced: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Node {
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

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "{} node with output '{}'", self.kind, self.output_name),
            name => write!(f, "{} node '{name}'", self.kind),
        }
    }
}

impl Node {
    pub fn input(&self, index: usize) -> Option<Id> {
        self.inputs.get(index).copied().flatten()
    }

    /// Which of the quantized operators this is, if any.
    pub fn quantized_op(&self) -> Option<Op> {
        Op::ALL.into_iter().find(|op| self.domain == Op::DOMAIN && self.kind == op.name())
    }
}

impl<'a> Value<'a> {
    /// One of which only the name is known.
    pub fn named(name: String) -> Self {
        Self {
            name,
            known: Input { element: Element::Other(0), shape: None, bytes: None },
            is_constant: false,
            is_replaced: false,
        }
    }

    /// A constant's sizes.
    pub fn fixed_dims(&self) -> Option<Vec<usize>> {
        self.known.shape.as_ref().filter(|_| self.is_constant)?.known()
    }

    pub fn rank(&self) -> Option<usize> {
        self.known.shape.as_ref().map(|shape| shape.0.len())
    }

    /// A constant's bytes, once they are there.
    pub fn bytes(&self) -> &'a [u8] {
        self.known.bytes.unwrap_or_default()
    }
}

impl<'a> Graph<'a> {
    /// Declines a node that would read one of `inputs` from the file or on a GPU, though the session replaces it.
    pub fn expect_unreplaced(&self, inputs: impl IntoIterator<Item = Id>) -> Result<()> {
        match inputs.into_iter().map(|id| &self.values[id]).find(|value| value.is_replaced) {
            Some(value) => Err(Error::Unsupported(format!("the session's options replace its input {}", value.name))),
            None => Ok(()),
        }
    }

    /// `node` in the terms of `ops`, if it is one of the quantized operators.
    pub fn quantized(&self, node: &Node) -> Option<ops::Node<'a>> {
        let op = node.quantized_op()?;
        let inputs = node.inputs.iter().map(|id| id.map(|id| self.values[id].known.clone())).collect();
        let (name, output, attributes) = (node.name.clone(), node.output_name.clone(), node.attributes.clone());
        Some(ops::Node { op, name, output, attributes, inputs, widened: false })
    }
}
