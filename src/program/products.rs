//! Finds the `MatMul` and `Gemm` nodes whose weights come from a `DequantizeLinear`, and rewrites them as `MatMulNBits`.

use std::collections::HashMap;

use super::{Graph, Id, Value, Vertex};
use crate::error::{Error, Result};
use crate::ops::layer::{BIAS, Dequantized};
use crate::ops::{Input, Node, Op, Shape};

/// Comes before each reason that concerns a product. `nibble inspect` knows them by it.
const CONTEXT: &str = "dequantized weights";
/// The place of a `Gemm`'s input C.
const TERM: usize = 2;

/// Nodes are indices into [`Graph::vertices`].
pub struct Product {
    pub node: usize,
    /// The `DequantizeLinear`, and the nodes from there to input B.
    pub chain: Vec<usize>,
}

/// The weights of each product that was rewritten, by the name of its output.
pub type Sources<'a> = HashMap<String, Dequantized<'a>>;

impl Product {
    pub fn all(graph: &Graph) -> Vec<Self> {
        let makers = graph.makers();
        let chain_to = |mut reader: usize| {
            let mut chain = Vec::new();
            loop {
                reader = makers[graph.vertices[reader].input(usize::from(chain.is_empty()))?]?;
                chain.insert(0, reader);
                match graph.vertices[reader].op()? {
                    Op::Cast | Op::Reshape | Op::Transpose => {}
                    // One that reads another node has activations, and no weights.
                    Op::DequantizeLinear if makers[graph.vertices[reader].input(0)?].is_none() => return Some(chain),
                    _ => return None,
                }
            }
        };
        let is_product = |vertex: &Vertex| !vertex.is_taken && matches!(vertex.op(), Some(Op::MatMul | Op::Gemm));
        let nodes = (0..graph.vertices.len()).filter(|&node| is_product(&graph.vertices[node]));
        nodes.filter_map(|node| Some(Self { node, chain: chain_to(node)? })).collect()
    }

    pub fn nodes(&self) -> impl Iterator<Item = usize> {
        self.chain.iter().copied().chain([self.node])
    }

    /// Names the node in `error`.
    pub fn blame(&self, graph: &Graph, error: Error) -> Error {
        error.within(CONTEXT).within(&graph.vertices[self.node])
    }

    pub fn weights<'a>(&self, graph: &Graph<'a>) -> Result<Dequantized<'a>> {
        let checked = |index: usize| {
            let vertex = &graph.vertices[index];
            if vertex.is_taken {
                return Err(Error::Unsupported(format!("another provider has {vertex}")));
            }
            let node = graph.node(vertex).expect("the operator was matched");
            graph.expect_unreplaced(vertex.inputs.iter().flatten().copied())?;
            node.op.expect_version(vertex.version).and_then(|()| node.expect_known_names())?;
            Ok(node)
        };
        let chain: Vec<Node> = self.chain.iter().map(|&index| checked(index)).collect::<Result<_>>()?;
        // Each but the first reads the one before it.
        let inputs = self.chain.iter().enumerate().flat_map(|(step, &at)| &graph.vertices[at].inputs[step.min(1)..]);
        if let Some(value) = inputs.flatten().map(|&id| &graph.values[id]).find(|value| !value.is_constant) {
            return Err(Error::Unsupported(format!("{} is not constant", value.name)));
        }
        Dequantized::new(&chain, &checked(self.node)?)
    }

    /// A `Gemm`'s input C, if it takes an `Add` because it is no constant bias.
    pub fn added_term(&self, graph: &Graph, weights: &Dequantized) -> Option<Id> {
        let is_row = |dims: Vec<usize>| matches!(dims[..], [size] | [1, size] if size == weights.channels);
        graph.vertices[self.node].input(TERM).filter(|&id| !graph.values[id].fixed_dims().is_some_and(is_row))
    }

    /// The `MatMulNBits` that will replace it, unless it is malformed.
    pub fn as_layer<'a>(&self, graph: &mut Graph<'a>) -> Option<Node<'a>> {
        let vertices = self.replacement(graph, &self.weights(graph).ok()?);
        graph.node(&vertices[0])
    }

    /// The nodes that replace it. Their weights have no bytes yet.
    fn replacement<'a>(&self, graph: &mut Graph<'a>, weights: &Dequantized) -> Vec<Vertex> {
        let (old, term) = (graph.vertices[self.node].clone(), self.added_term(graph, weights));
        let mut constants = Vec::from(weights.inputs(None));
        constants.resize(BIAS - 1, None);
        let as_row = |id: Id| Input { shape: Some(Shape::of(&[weights.channels])), ..graph.values[id].known.clone() };
        constants.push(old.input(TERM).filter(|_| term.is_none()).map(as_row));
        let mut add_value = |known, is_constant| {
            graph.values.push(Value { known, is_constant, ..Value::named(old.output_name.clone()) });
            graph.values.len() - 1
        };
        let constants = constants.into_iter().map(|known| Some(add_value(known?, true)));
        let inputs = [old.input(0)].into_iter().chain(constants).collect();
        let like_old = |domain: &str, op: Op, version| Vertex {
            domain: domain.into(),
            kind: op.name().into(),
            version,
            ..old.clone()
        };
        let attributes = weights.attributes();
        let dense = Vertex { attributes, inputs, ..like_old(Op::DOMAIN, Op::MatMulNBits, Op::OPSET) };
        let Some(term) = term else { return vec![dense] };
        let known = Input { element: graph.values[term].known.element, shape: None, bytes: None };
        graph.values.push(Value { known, ..Value::named(old.output_name.clone()) });
        let product = Some(graph.values.len() - 1);
        let sum =
            Vertex { attributes: Default::default(), inputs: vec![product, Some(term)], ..like_old("", Op::Add, 14) };
        vec![Vertex { outputs: vec![product], ..dense }, sum]
    }
}

/// Nothing but `products` may read what their chains make.
pub fn rewrite<'a>(graph: &mut Graph<'a>, products: &[Product]) -> Result<Sources<'a>> {
    let mut replacements = vec![None; graph.vertices.len()];
    let mut sources = Sources::new();
    for product in products {
        let weights = product.weights(graph).map_err(|error| product.blame(graph, error))?;
        product.chain.iter().for_each(|&index| replacements[index] = Some(Vec::new()));
        replacements[product.node] = Some(product.replacement(graph, &weights));
        sources.insert(graph.vertices[product.node].output_name.clone(), weights);
    }
    let vertices = std::mem::take(&mut graph.vertices).into_iter().zip(replacements);
    graph.vertices = vertices.flat_map(|(old, new)| new.unwrap_or_else(|| vec![old])).collect();
    Ok(sources)
}
