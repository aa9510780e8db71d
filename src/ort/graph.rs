//! Reads the runtime's graphs into our own.

use std::collections::HashMap;
use std::ptr;

use super::value::{declared, weight};
use super::{Api, Owned, call, fetch, function, sys, text};
use crate::error::Result;
use crate::float::Floats;
use crate::ops::{Attribute, Element, Input, Op};
use crate::program::{Graph, Id, Value, Vertex};

/// Its place among the inputs of `MatMulNBits`.
const ZERO_POINTS: usize = 3;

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

pub struct GraphReader<'a> {
    api: Api,
    /// Asking for a constant's bytes may load it from its file, so otherwise only those that decide something get theirs.
    loads_weights: bool,
    ids: HashMap<String, Id>,
    pub graph: Graph<'a>,
    /// The runtime's own, for each of the graph's.
    pub nodes: Vec<*const sys::OrtNode>,
}

impl GraphReader<'_> {
    pub fn new(api: Api, loads_weights: bool) -> Self {
        Self { api, loads_weights, ids: HashMap::new(), graph: Graph::default(), nodes: Vec::new() }
    }

    /// Of the nodes that are taken or not `is_wanted`, only the wiring is read.
    ///
    /// # Safety
    /// `graph` outlives the reader.
    pub unsafe fn read(&mut self, graph: *const sys::OrtGraph, is_wanted: fn(&Vertex) -> bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.nodes = list!(self.api, Graph_GetNumNodes, Graph_GetNodes, graph);
            self.graph.vertices =
                self.nodes.clone().into_iter().map(|node| self.node(node, is_wanted)).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// The inputs and the outputs of the node that the graph has been fused into.
    ///
    /// # Safety
    /// `node` is live.
    pub unsafe fn ends_of(&mut self, node: *const sys::OrtNode) -> Result<[Vec<Id>; 2]> {
        // SAFETY: the caller's promise.
        let Vertex { inputs, outputs, .. } = unsafe { self.node(node, |_| false) }?;
        Ok([inputs, outputs].map(|ids| ids.into_iter().flatten().collect()))
    }

    unsafe fn node(&mut self, handle: *const sys::OrtNode, is_wanted: fn(&Vertex) -> bool) -> Result<Vertex> {
        let api = self.api;
        // SAFETY: the node is live, and so is all that it leads to.
        unsafe {
            let mut node = Vertex {
                domain: text(fetch!(api, Node_GetDomain(handle))?),
                kind: text(fetch!(api, Node_GetOperatorType(handle))?),
                version: fetch!(api, Node_GetSinceVersion(handle))?,
                name: text(fetch!(api, Node_GetName(handle))?),
                is_taken: !text(fetch!(api, Node_GetEpName(handle))?).is_empty(),
                ..Vertex::default()
            };
            let in_full = !node.is_taken && is_wanted(&node);
            let mut inputs = list!(api, Node_GetNumInputs, Node_GetInputs, handle);
            inputs.extend(list!(api, Node_GetNumImplicitInputs, Node_GetImplicitInputs, handle));
            let outputs = list!(api, Node_GetNumOutputs, Node_GetOutputs, handle);
            node.inputs = inputs.iter().map(|&input| self.value(input, in_full)).collect::<Result<_>>()?;
            // Float zero points decide the size of the packed weights.
            if let (true, Some(Op::MatMulNBits), Some(id)) = (in_full, node.op(), node.input(ZERO_POINTS))
                && let value @ Value { is_constant: true, .. } = &mut self.graph.values[id]
                && matches!(value.known.element, Element::Float(_))
            {
                value.known = weight(api, fetch!(api, ValueInfo_GetInitializerValue(inputs[ZERO_POINTS]))?)?;
            }
            node.outputs = outputs.into_iter().map(|output| self.value(output, false)).collect::<Result<_>>()?;
            if let [Some(first), ..] = node.outputs[..] {
                node.output_name = self.graph.values[first].name.clone();
            }
            if in_full {
                for attribute in list!(api, Node_GetNumAttributes, Node_GetAttributes, handle) {
                    node.attributes
                        .0
                        .insert(text(fetch!(api, OpAttr_GetName(attribute))?), read_attribute(api, attribute)?);
                }
            }
            Ok(node)
        }
    }

    unsafe fn value(&mut self, handle: *const sys::OrtValueInfo, in_full: bool) -> Result<Option<Id>> {
        if handle.is_null() {
            return Ok(None);
        }
        let (api, values) = (self.api, &mut self.graph.values);
        // SAFETY: the value is a live node's, and an initializer lives as long as the graph.
        unsafe {
            let id = *self.ids.entry(text(fetch!(api, GetValueInfoName(handle))?)).or_insert_with_key(|name| {
                values.push(Value::named(name.clone()));
                values.len() - 1
            });
            if in_full {
                let value = &mut values[id];
                value.known = declared(api, fetch!(api, GetValueInfoTypeInfo(handle))?)?;
                value.is_output = fetch!(api, ValueInfo_IsGraphOutput(handle))?;
                value.is_constant = fetch!(api, ValueInfo_IsConstantInitializer(handle))?;
                value.has_default = fetch!(api, ValueInfo_IsOptionalGraphInput(handle))?;
                if value.is_constant && (self.loads_weights || value.known.element.is_integer()) {
                    value.known = weight(api, fetch!(api, ValueInfo_GetInitializerValue(handle))?)?;
                }
            }
            Ok(Some(id))
        }
    }
}

/// # Safety
/// `attribute` is live.
pub(super) unsafe fn read_attribute(api: Api, attribute: *const sys::OrtOpAttr) -> Result<Attribute> {
    // SAFETY: the caller's promise, and each read is given the length of its buffer.
    unsafe {
        let kind = fetch!(api, OpAttr_GetType(attribute))?;
        let all_bytes = || {
            // With no room this fails, but it gives the length.
            let mut length = 0;
            let _ = call!(api, ReadOpAttr(attribute, kind, ptr::null_mut(), 0, &mut length));
            let mut words = vec![0_u64; length.div_ceil(8)];
            let read = fetch!(api, ReadOpAttr(attribute, kind, words.as_mut_ptr().cast(), length));
            read.map(|_| bytemuck::cast_slice::<_, u8>(&words)[..length].to_vec())
        };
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
            sys::ORT_OP_ATTR_STRING => Attribute::Text(String::from_utf8_lossy(&all_bytes()?).into_owned()),
            sys::ORT_OP_ATTR_INTS => Attribute::Ints(bytemuck::pod_collect_to_vec(&all_bytes()?)),
            sys::ORT_OP_ATTR_TENSOR => {
                let value = fetch!(api, OpAttr_GetTensorAttributeAsOrtValue(attribute))?;
                let _release = Owned::new(value, function!(api, ReleaseValue));
                match weight(api, value)? {
                    Input { element: Element::Float(kind), bytes: Some(bytes), .. } if bytes.len() == kind.bytes() => {
                        Attribute::Element(kind, Floats { kind, bytes }.get(0))
                    }
                    _ => Attribute::Other,
                }
            }
            _ => Attribute::Other,
        })
    }
}
