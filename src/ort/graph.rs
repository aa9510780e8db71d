//! The nodes of a graph, as a provider sees them before it claims any.

use std::ptr;

use super::value::{declared, weight};
use super::{Api, call, fetch, sys, text};
use crate::error::Result;
use crate::ops::{Attribute, Attributes, Element, Input, Node, Op};

/// Reads a list that the API gives through one function for its length and one for its elements.
macro_rules! list {
    ($api:expr, $count:ident, $elements:ident, $owner:expr) => {{
        let mut list = vec![ptr::null(); fetch!($api, $count($owner))?];
        if !list.is_empty() {
            call!($api, $elements($owner, list.as_mut_ptr(), list.len()))?;
        }
        list
    }};
}

pub struct GraphNode {
    api: Api,
    pub node: *const sys::OrtNode,
}

impl GraphNode {
    /// The nodes of `graph` that no other provider has claimed.
    ///
    /// # Safety
    /// `graph` outlives the nodes.
    pub unsafe fn unclaimed(api: Api, graph: *const sys::OrtGraph) -> Result<Vec<Self>> {
        let mut nodes = Vec::new();
        // SAFETY: the caller's promise.
        unsafe {
            for node in list!(api, Graph_GetNumNodes, Graph_GetNodes, graph) {
                if text(fetch!(api, Node_GetEpName(node))?).is_empty() {
                    nodes.push(Self { api, node });
                }
            }
        }
        Ok(nodes)
    }

    /// The opset in which the node's schema last changed.
    pub fn since_version(&self) -> Result<i32> {
        // SAFETY: the node is live.
        unsafe { fetch!(self.api, Node_GetSinceVersion(self.node)) }
    }

    /// The node, if it is one of our operators.
    pub fn read(&self) -> Result<Option<Node<'_>>> {
        let Self { api, node } = *self;
        // SAFETY: the node is live, and so is all that it leads to.
        unsafe {
            let (domain, name) =
                (text(fetch!(api, Node_GetDomain(node))?), text(fetch!(api, Node_GetOperatorType(node))?));
            let Some(op) = Op::ALL.into_iter().find(|op| domain == Op::DOMAIN && name == op.name()) else {
                return Ok(None);
            };
            let mut attributes = Attributes::default();
            for attribute in list!(api, Node_GetNumAttributes, Node_GetAttributes, node) {
                attributes.0.insert(text(fetch!(api, OpAttr_GetName(attribute))?), self.attribute(attribute)?);
            }
            let inputs = list!(api, Node_GetNumInputs, Node_GetInputs, node);
            let inputs = inputs.into_iter().map(|input| (!input.is_null()).then(|| self.input(input)).transpose());
            let output = match list!(api, Node_GetNumOutputs, Node_GetOutputs, node)[..] {
                [output, ..] if !output.is_null() => text(fetch!(api, GetValueInfoName(output))?),
                _ => String::new(),
            };
            let name = text(fetch!(api, Node_GetName(node))?);
            Ok(Some(Node { op, name, output, attributes, inputs: inputs.collect::<Result<_>>()?, widened: false }))
        }
    }

    unsafe fn input(&self, value: *const sys::OrtValueInfo) -> Result<Input<'_>> {
        let api = self.api;
        // SAFETY: `value` is this node's, and an initializer lives as long as the graph.
        unsafe {
            let input = declared(api, fetch!(api, GetValueInfoTypeInfo(value))?)?;
            // Only indices have values to check, and asking for a weight would load it.
            if input.element == Element::I32 && fetch!(api, ValueInfo_IsConstantInitializer(value))? {
                return weight(api, fetch!(api, ValueInfo_GetInitializerValue(value))?);
            }
            Ok(input)
        }
    }

    unsafe fn attribute(&self, attribute: *const sys::OrtOpAttr) -> Result<Attribute> {
        let api = self.api;
        // SAFETY: `attribute` is this node's, and each read is given the length of its buffer.
        unsafe {
            let kind = fetch!(api, OpAttr_GetType(attribute))?;
            Ok(match kind {
                sys::ORT_OP_ATTR_INT => {
                    let mut value = 0_i64;
                    fetch!(api, ReadOpAttr(attribute, kind, (&raw mut value).cast(), size_of::<i64>()))?;
                    Attribute::Int(value)
                }
                sys::ORT_OP_ATTR_FLOAT => {
                    let mut value = 0_f32;
                    fetch!(api, ReadOpAttr(attribute, kind, (&raw mut value).cast(), size_of::<f32>()))?;
                    Attribute::Float(value)
                }
                sys::ORT_OP_ATTR_STRING => {
                    // With no room this fails, but it gives the length.
                    let mut length = 0;
                    let _ = call!(api, ReadOpAttr(attribute, kind, ptr::null_mut(), 0, &mut length));
                    let mut bytes = vec![0_u8; length];
                    fetch!(api, ReadOpAttr(attribute, kind, bytes.as_mut_ptr().cast(), length))?;
                    Attribute::Text(String::from_utf8_lossy(&bytes).into_owned())
                }
                _ => Attribute::Other,
            })
        }
    }
}
