//! Divides a graph into the regions that run whole.

use std::collections::BTreeMap;

use super::draft::Draft;
use super::{Graph, Id};
use crate::error::Error;
use crate::float::Float;
use crate::ops::{Element, Op, Setup};

/// Nodes are indices into [`Graph::vertices`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Claims {
    pub regions: Vec<Vec<usize>>,
    /// Why each other node is left to another provider. Quantized ones are in neither list: they may run alone.
    pub declined: Vec<String>,
}

/// Without `fallback`, no other provider may take what we leave.
pub fn partition(graph: &Graph, setup: Setup, fallback: bool) -> Claims {
    let mut claims = Claims::default();
    let is_quantized = |index: usize| graph.vertices[index].is_quantized();
    let mut fits = vec![false; graph.vertices.len()];
    for index in (0..fits.len()).filter(|&index| !graph.vertices[index].is_taken) {
        match Draft::new(graph, index, setup) {
            Ok(_) => fits[index] = true,
            Err(_) if is_quantized(index) => {}
            Err(Error::Unsupported(reason)) => claims.declined.push(reason),
            // It fails as its region is compiled, since the runtime drops an error that is raised here.
            Err(_) => fits[index] = true,
        }
    }
    decline_rankings(graph, &mut fits, &mut claims);
    for region in stages(graph, &fits) {
        if region.iter().all(|&index| is_quantized(index)) {
            continue;
        }
        let is_heavy = |index: usize| {
            is_quantized(index)
                || matches!(
                    graph.vertices[index].op(),
                    Some(Op::GroupQueryAttention | Op::GatedDeltaNet | Op::LinearAttention | Op::NibbleSample)
                )
        };
        let is_worthwhile = region.iter().any(|&index| is_heavy(index));
        // The runtime has few bf16 kernels, and without one the model would not load.
        let is_bf16 = |id: &Id| graph.values[*id].known.element == Element::Float(Float::Bf16);
        let needs_us =
            !fallback || region.iter().any(|&index| graph.vertices[index].inputs.iter().flatten().any(is_bf16));
        if is_worthwhile || needs_us || region.len() == graph.vertices.len() {
            claims.regions.push(region);
        } else {
            let reason = "no attention or quantized node would run with it, so a region would cost more than it saves";
            claims.declined.extend(region.iter().map(|&index| format!("{}: {reason}", graph.vertices[index])));
        }
    }
    claims
}

/// A `TopK` leaves its indices in the back end's memory, where only two operators of ours can read them.
fn decline_rankings(graph: &Graph, fits: &mut [bool], claims: &mut Claims) {
    let mut is_read_on_host = vec![false; graph.values.len()];
    for (vertex, _) in graph.vertices.iter().zip(&*fits).filter(|(_, fits)| **fits) {
        if !matches!(vertex.op(), Some(Op::GatherElements | Op::ScatterElements)) {
            vertex.inputs.iter().flatten().for_each(|&id| is_read_on_host[id] = true);
        }
    }
    for (vertex, fits) in graph.vertices.iter().zip(fits).filter(|(vertex, _)| vertex.op() == Some(Op::TopK)) {
        if *fits && vertex.outputs.iter().skip(1).flatten().any(|&id| is_read_on_host[id]) {
            *fits = false;
            claims.declined.push(format!("{vertex}: its indices are needed on the host"));
        }
    }
}

/// Groups the nodes that fit by how often a path to them has left such nodes. No path leaves a group and comes back.
fn stages(graph: &Graph, fits: &[bool]) -> impl Iterator<Item = Vec<usize>> {
    // Each value's stage, and whether its maker fits.
    let mut made = vec![(0, false); graph.values.len()];
    let mut stages = BTreeMap::<usize, Vec<usize>>::new();
    for (index, node) in graph.vertices.iter().enumerate() {
        let after = |&id: &usize| made[id].0 + usize::from(made[id].1 && !fits[index]);
        let stage = node.inputs.iter().flatten().map(after).max().unwrap_or(0);
        node.outputs.iter().flatten().for_each(|&id| made[id] = (stage, fits[index]));
        if fits[index] {
            stages.entry(stage).or_default().push(index);
        }
    }
    stages.into_values()
}
