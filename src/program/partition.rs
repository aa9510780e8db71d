//! Divides a graph into the regions that run whole.

use std::collections::BTreeMap;

use super::draft::Draft;
use super::products::Product;
use super::{Graph, Id};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::{Element, Op, Setup, layer};

/// What a provider's regions may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Every operator that we know. Without `fallback`, no other provider may take what we leave.
    Decoders { fallback: bool },
    /// Only products with dequantized weights.
    Products,
    /// It forms none, for this reason.
    Nothing(&'static str),
}

/// Nodes are indices into [`Graph::vertices`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Claims {
    pub regions: Vec<Vec<usize>>,
    /// Why each other node is left to another provider. Quantized ones are in no list: they may run alone.
    pub declined: Vec<String>,
    /// Likewise, of products with dequantized weights and of paged attention, which the user should hear about.
    pub declined_loudly: Vec<String>,
}

pub fn partition(graph: &Graph, setup: Setup, reach: Reach) -> Claims {
    let mut claims = Claims::default();
    let mut products = Product::all(graph);
    let mut fits = vec![false; graph.vertices.len()];
    if let Reach::Decoders { .. } = reach {
        fits = Vec::from_iter(graph.vertices.iter().map(|vertex| !vertex.is_taken));
        // These go where their product goes.
        products.iter().flat_map(Product::nodes).for_each(|index| fits[index] = false);
        for (index, fits) in fits.iter_mut().enumerate().filter(|(_, fits)| **fits) {
            *fits = fits_region(graph, index, setup, reach, &mut claims);
        }
        decline_rankings(graph, &mut fits, &mut claims);
    }
    let mut keeps = |product: &Product, verdict: Result<()>| match verdict {
        Err(error @ Error::Unsupported(_)) => {
            claims.declined_loudly.push(product.blame(graph, error).to_string());
            false
        }
        _ => true,
    };
    products.retain(|product| keeps(product, check_product(graph, product, setup, reach)));
    // Declining one product can divide the region of others.
    loop {
        let (mut regions, light) = group(graph, fits.clone(), &products, setup, reach);
        let (escapes, count) = (add_chains(graph, &mut regions, &products), products.len());
        products.retain(|product| {
            let escaping = product.chain.iter().find(|&&index| escapes[index]).map(|&index| &graph.vertices[index]);
            let reason = |vertex| Error::Unsupported(format!("the output of {vertex} is also needed elsewhere"));
            keeps(product, escaping.map(reason).map_or(Ok(()), Err))
        });
        if products.len() == count {
            let reason = "no attention or quantized node would run with it, so a region would cost more than it saves";
            claims.declined.extend(light.iter().map(|&index| format!("{}: {reason}", graph.vertices[index])));
            return Claims { regions, ..claims };
        }
    }
}

/// A malformed node fits, and so does one that no other provider could run. It fails as its region is compiled, since
/// the runtime drops an error that is raised here.
fn fits_region(graph: &Graph, index: usize, setup: Setup, reach: Reach, claims: &mut Claims) -> bool {
    let op = graph.vertices[index].op();
    // The runtime's CPU provider has no kernel for it.
    let is_paged = op == Some(Op::PagedAttention);
    let needs_us = op.is_some_and(Op::is_own) || (is_paged && reach == Reach::Decoders { fallback: false });
    match Draft::new(graph, index, setup) {
        checked if graph.vertices[index].is_quantized() => checked.is_ok() && !runs_on_host(graph, index, setup),
        Err(Error::Unsupported(reason)) if !needs_us => {
            if is_paged { &mut claims.declined_loudly } else { &mut claims.declined }.push(reason);
            false
        }
        _ => true,
    }
}

/// Whether a GPU leaves the layer to the CPU's kernels. It then runs alone.
fn runs_on_host(graph: &Graph, index: usize, setup: Setup) -> bool {
    let is_exact = |node| layer::needs_exact_f32(&node, setup.options);
    !setup.limits.exact_f32 && graph.node(&graph.vertices[index]).is_some_and(is_exact)
}

fn check_product(graph: &Graph, product: &Product, setup: Setup, reach: Reach) -> Result<()> {
    if let Reach::Nothing(reason) = reach {
        return Err(Error::Unsupported(reason.into()));
    }
    let weights = product.weights(graph)?;
    let is_alone = reach == Reach::Products || runs_on_host(graph, product.node, setup);
    if is_alone && product.added_term(graph, &weights).is_some() {
        return Err(Error::Unsupported("input C is not a constant bias, and no Add can run here".into()));
    }
    Ok(())
}

/// The regions, without the chains of their products, and the nodes that fit but are not worth one.
fn group(
    graph: &Graph,
    mut fits: Vec<bool>,
    products: &[Product],
    setup: Setup,
    reach: Reach,
) -> (Vec<Vec<usize>>, Vec<usize>) {
    let (mut regions, mut light, mut is_product) = (Vec::new(), Vec::new(), vec![false; fits.len()]);
    for &Product { node, .. } in products {
        (is_product[node], fits[node]) = (true, !runs_on_host(graph, node, setup));
        regions.extend((!fits[node]).then(|| vec![node]));
    }
    let is_quantized = |&index: &usize| graph.vertices[index].is_quantized();
    for region in stages(graph, &fits).filter(|region| !region.iter().all(is_quantized)) {
        let is_heavy = |index: &usize| {
            is_quantized(index)
                || is_product[*index]
                || graph.vertices[*index].op().is_some_and(|op| {
                    op.is_own()
                        || matches!(
                            op,
                            Op::GroupQueryAttention | Op::PagedAttention | Op::GatedDeltaNet | Op::LinearAttention
                        )
                })
        };
        // The runtime has few bf16 kernels, and without one the model would not load.
        let is_bf16 = |id: &Id| graph.values[*id].known.element == Element::Float(Float::Bf16);
        let needs_us = reach == Reach::Decoders { fallback: false }
            || region.iter().any(|&index| graph.vertices[index].inputs.iter().flatten().any(is_bf16));
        if region.iter().any(is_heavy) || needs_us || region.len() == graph.vertices.len() {
            regions.push(region);
        } else {
            light.extend(region);
        }
    }
    (regions, light)
}

/// Puts each product's chain into its region. A region never computes a chain's outputs, so this says for each node
/// whether it is in a chain, and its output is needed as more than the weights of that region's products.
fn add_chains(graph: &Graph, regions: &mut [Vec<usize>], products: &[Product]) -> Vec<bool> {
    let count = graph.vertices.len();
    // Each node's region, and its place for weights.
    let (mut homes, mut places) = (vec![None; count], vec![None; count]);
    for (home, region) in regions.iter().enumerate() {
        region.iter().for_each(|&index| homes[index] = Some(home));
    }
    for product in products {
        let home = homes[product.node].expect("a product is worth a region");
        places[product.node] = Some(1);
        for &index in &product.chain {
            if places[index].replace(0).is_none() {
                homes[index] = Some(home);
                regions[home].push(index);
            }
        }
    }
    let (makers, mut escapes) = (graph.makers(), vec![false; count]);
    for (reader, vertex) in graph.vertices.iter().enumerate() {
        for (place, id) in vertex.inputs.iter().enumerate().filter_map(|(place, id)| Some((place, (*id)?))) {
            if let Some(maker) = makers[id].filter(|&maker| places[maker] == Some(0)) {
                let stays = homes[reader] == homes[maker] && places[reader] == Some(place);
                escapes[maker] |= graph.values[id].is_output || !stays;
            }
        }
    }
    escapes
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
