//! The constants that tasks read in a run. Weights are their layers'.

use std::collections::HashSet;

use super::survey::stored_bytes;
use super::{Graph, Id};
use crate::backend::{Backend, Buffer};
use crate::error::Result;
use crate::ops::{Integers, Op, Tensor};

/// A smaller constant is copied, since a mapping of its own would cost more than it saves.
const MIN_KEPT_BYTES: usize = 1 << 20;

/// Where the runtime holds a graph's constants while it loads.
pub trait Storage {
    /// Lets `bytes` leave the process's memory, if they can be read again from a file.
    fn evict(&self, bytes: &[u8]);
    /// The same bytes after the load, if they are in a file. Only the pages that are read then take memory.
    fn keep(&self, bytes: &[u8]) -> Option<Box<dyn Buffer>>;
}

/// The large constants of which `nodes` only gather rows, such as embeddings.
pub fn tables(graph: &Graph, nodes: &[usize]) -> HashSet<Id> {
    let (mut gathered, mut read) = (HashSet::new(), HashSet::new());
    for vertex in nodes.iter().map(|&index| &graph.vertices[index]) {
        let is_gather = matches!(vertex.op(), Some(Op::Gather | Op::GatherBlockQuantized));
        let takes_rows = is_gather && matches!(vertex.attributes.int("axis"), Ok(None | Some(0)));
        if takes_rows { &mut gathered } else { &mut read }.extend(vertex.operands().map(|(_, id)| id));
    }
    gathered.retain(|id| !read.contains(id) && stored_bytes(&graph.values[*id].known) >= MIN_KEPT_BYTES);
    gathered
}

/// By their ids.
pub struct Constants {
    pub tensors: Vec<Option<Tensor>>,
    pub integers: Vec<Option<Integers>>,
    tables: HashSet<Id>,
    buffers: Vec<Box<dyn Buffer>>,
}

impl Constants {
    pub fn new(graph: &Graph) -> Self {
        let (values, tables) = (graph.values.len(), tables(graph, &Vec::from_iter(0..graph.vertices.len())));
        Self { tensors: vec![None; values], integers: vec![None; values], tables, buffers: Vec::new() }
    }

    /// Does nothing the second time.
    pub fn load(&mut self, graph: &Graph, id: Id, backend: &dyn Backend, storage: &dyn Storage) -> Result<()> {
        if self.tensors[id].is_some() || self.integers[id].is_some() {
            return Ok(());
        }
        let value = &graph.values[id];
        let (element, bytes) = (value.known.element, value.bytes());
        let dims = value.fixed_dims().expect("a constant has sizes");
        if element.is_integer() {
            self.integers[id] = Some(Integers::decode(element, dims, bytes)?);
            return Ok(());
        }
        let on_host = backend.limits().host_memory;
        let kept = if on_host && bytes.len() >= MIN_KEPT_BYTES { storage.keep(bytes) } else { None };
        let copy = || if self.tables.contains(&id) { backend.table(bytes) } else { backend.constant(bytes) };
        let buffer = kept.map_or_else(copy, Ok)?;
        storage.evict(bytes);
        self.tensors[id] =
            Some(Tensor { element, dims: dims.into(), address: buffer.pointer(), bytes: bytes.len(), on_host });
        self.buffers.push(buffer);
        Ok(())
    }
}
