//! What a graph's nodes will hold in a device's memory, from their shapes alone.

use std::collections::{BTreeSet, HashSet};

use super::constants::tables;
use super::fuse::narrowness;
use super::products::Product;
use super::{Graph, Id};
use crate::backend::LayerSpec;
use crate::ops::{Element, Input, Node, Op, Setup, layer};

#[derive(Debug, Clone, Copy)]
pub enum Holding<'a> {
    /// Its weights cannot be read.
    Layer { spec: &'a LayerSpec<'a>, is_constant: bool },
    /// So many bytes.
    Constant(usize),
    /// A constant that goes to [`Backend::table`](crate::backend::Backend::table).
    Table(usize),
    /// An initializer that the runtime itself copies to the device.
    Copy(usize),
}

/// Tells `hold` of all that `regions` and the `lone` nodes need. A malformed node needs nothing: it fails as it loads.
///
/// Fusions are left out, since they only move the same weights about.
pub fn survey(graph: &mut Graph, regions: &[Vec<usize>], lone: &[usize], setup: Setup, hold: &mut dyn FnMut(Holding)) {
    let products = Product::all(graph);
    let mut copies = BTreeSet::new();
    for region in regions {
        let members = HashSet::<usize>::from_iter(region.iter().copied());
        let products = Vec::from_iter(products.iter().filter(|product| members.contains(&product.node)));
        for node in products.iter().filter_map(|product| product.as_layer(graph)) {
            hold_weights(&node, true, setup, hold);
        }
        let rewritten = HashSet::<usize>::from_iter(products.into_iter().flat_map(Product::nodes));
        let others = Vec::from_iter(region.iter().copied().filter(|index| !rewritten.contains(index)));
        hold_region(graph, &others, setup, hold);
        copies.extend(operands(graph, &others).filter(|&id| graph.values[id].has_default));
    }
    for vertex in lone.iter().map(|&index| &graph.vertices[index]) {
        let Some(node) = graph.node(vertex) else { continue };
        let is_constant = |(place, _)| vertex.input(place).is_some_and(|id| graph.values[id].is_constant);
        hold_weights(&node, node.weights().all(is_constant), setup, hold);
    }
    copies.extend(operands(graph, lone).filter(|&id| graph.values[id].is_constant || graph.values[id].has_default));
    copies.into_iter().for_each(|id| hold(Holding::Copy(stored_bytes(&graph.values[id].known))));
}

fn hold_region(graph: &Graph, region: &[usize], setup: Setup, hold: &mut dyn FnMut(Holding)) {
    let nodes = Vec::from_iter(region.iter().filter_map(|&index| graph.node(&graph.vertices[index])));
    let mixtures = nodes.iter().filter(|node| matches!(node.op, Op::QMoE | Op::MoE));
    let experts = HashSet::<usize>::from_iter(mixtures.filter_map(|node| *node.shape_of(2)?.0.first()?));
    for node in &nodes {
        let Some([channels, depth]) = hold_weights(node, true, setup, hold) else { continue };
        // A norm that runs a router, or another narrow layer, has its weights once more: as they are, or in f32.
        let is_narrow = experts.contains(&channels) || channels * narrowness(node.op) <= depth;
        if is_narrow && channels <= setup.limits.max_fused_logits {
            let weights = node.inputs[1].as_ref().filter(|_| node.op == Op::MatMul);
            hold(Holding::Constant(weights.map_or(4 * channels * depth, stored_bytes) + 32 * channels));
        }
    }
    let tables = tables(graph, region);
    for id in BTreeSet::from_iter(operands(graph, region)) {
        let value = &graph.values[id];
        if value.is_constant && !value.known.element.is_integer() {
            hold(if tables.contains(&id) { Holding::Table } else { Holding::Constant }(stored_bytes(&value.known)));
        }
    }
}

/// Gives the channels and the depth of a dense layer.
fn hold_weights(node: &Node, is_constant: bool, setup: Setup, hold: &mut dyn FnMut(Holding)) -> Option<[usize; 2]> {
    if !(node.op.is_quantized() || node.op == Op::MatMul) {
        // Small ones grow most, by padding or by widening.
        let sizes = node.weights().map(|(_, weight)| stored_bytes(weight));
        sizes.for_each(|bytes| hold(Holding::Constant(bytes + (2 * bytes).min(128 << 10))));
        return None;
    }
    let spec = layer::outline(node, setup.options).filter(|_| !layer::needs_exact_f32(node, setup.options))?;
    hold(Holding::Layer { spec: &spec, is_constant });
    if let LayerSpec::Dense(problem, _) = spec { Some([problem.n, problem.k]) } else { None }
}

/// The inputs of `nodes` that are not weights.
fn operands<'g>(graph: &'g Graph, nodes: &'g [usize]) -> impl Iterator<Item = Id> + 'g {
    nodes.iter().flat_map(|&index| graph.vertices[index].operands().map(|(_, id)| id))
}

/// 0 if the shape is unknown, or so large that no file holds it.
pub(super) fn stored_bytes(input: &Input) -> usize {
    let size = match input.element {
        Element::Float(float) => float.bytes(),
        Element::I32 => 4,
        Element::I64 => 8,
        _ => 1,
    };
    let dims = input.shape.as_ref().and_then(|shape| shape.known());
    dims.and_then(|dims| dims.into_iter().try_fold(size, usize::checked_mul))
        .filter(|bytes| bytes >> 48 == 0)
        .unwrap_or(0)
}
