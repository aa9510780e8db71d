//! The operators of a region. Each is checked at load, and plans its launches in each run.

mod attention;
mod broadcast;
mod gather;
mod integers;
mod layer;
mod map;
mod norm;
mod router;
mod shapes;
mod split;
mod stated;

use std::ops::RangeInclusive;

pub use integers::Integers;
pub use map::{Arithmetic, Map};
pub use norm::Norm;
pub use router::{LOGITS, Router};
use stated::Stated;

use super::graph::{Graph, Node};
use super::step::Step;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::{Op, Options};

pub enum Operation {
    Layer(layer::Layer),
    Attention(attention::Attention),
    Map(Map),
    Norm(Norm),
    Gather(gather::Gather),
    Reshape(shapes::Reshape),
    Shape(shapes::Shape),
    Split(split::Split),
    Integer(integers::Operation),
}

impl Operation {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        match self {
            Self::Layer(layer) => layer.plan(step),
            Self::Attention(attention) => attention.plan(step),
            Self::Map(map) => map.plan(step),
            Self::Norm(norm) => norm.plan(step),
            Self::Gather(gather) => gather.plan(step),
            Self::Reshape(reshape) => reshape.plan(step),
            Self::Shape(shape) => shape.plan(step),
            Self::Split(split) => split.plan(step),
            Self::Integer(operation) => operation.plan(step),
        }
    }

    /// The one whose GEMMs this may launch.
    pub fn layer(&self) -> Option<&layer::Layer> {
        match self {
            Self::Layer(layer) => Some(layer),
            Self::Norm(norm) => norm.router.as_ref().map(|router| &router.layer),
            _ => None,
        }
    }

    /// Whether runs need the input at `place`.
    pub fn reads(&self, place: usize) -> bool {
        if let Self::Layer(layer) = self { layer.reads(place) } else { true }
    }
}

/// What we know of an operator's schemas.
struct Schema {
    domain: &'static str,
    kind: &'static str,
    /// The opsets in which they changed. A later one may mean something else.
    versions: RangeInclusive<i32>,
    attributes: &'static [&'static str],
    check: fn(&Stated) -> Result<Operation>,
}

const fn schema(
    (domain, kind): (&'static str, &'static str),
    versions: RangeInclusive<i32>,
    attributes: &'static [&'static str],
    check: fn(&Stated) -> Result<Operation>,
) -> Schema {
    Schema { domain, kind, versions, attributes, check }
}

const MS: &str = Op::DOMAIN;

#[rustfmt::skip]
static SCHEMAS: &[Schema] = &[
    schema(("", "Add"), 7..=14, &[], |node| map::check_binary(node, Arithmetic::Add)),
    schema(("", "Sub"), 7..=14, &[], |node| map::check_binary(node, Arithmetic::Sub)),
    schema(("", "Mul"), 7..=14, &[], |node| map::check_binary(node, Arithmetic::Mul)),
    schema(("", "Sigmoid"), 6..=13, &[], map::check_sigmoid),
    // The last two concern only 8-bit floats.
    schema(("", "Cast"), 6..=25, &["to", "saturate", "round_mode"], map::check_cast),
    schema(("", "Reshape"), 5..=25, &["allowzero"], shapes::check_reshape),
    schema(("", "Shape"), 1..=25, &["start", "end"], shapes::check_shape),
    schema(("", "Split"), 13..=18, &["axis", "num_outputs"], split::check),
    schema(("", "ReduceSum"), 13..=13, &["keepdims", "noop_with_empty_axes"], integers::check_sum),
    schema(("", "MatMul"), 1..=13, &[], layer::check_unquantized),
    schema(("", "Gather"), 1..=13, &["axis"], gather::check),
    schema((MS, "GatherBlockQuantized"), 1..=1, &["bits", "block_size", "gather_axis", "quantize_axis"], gather::check_quantized),
    schema(("", "SimplifiedLayerNormalization"), 1..=1, &["axis", "epsilon", "stash_type"], norm::check),
    schema((MS, "SkipSimplifiedLayerNormalization"), 1..=1, &["epsilon"], norm::check_with_skip),
    schema((MS, "GroupQueryAttention"), 1..=1, attention::ATTRIBUTES, attention::check),
];

fn schema_of(node: &Node) -> Option<&'static Schema> {
    SCHEMAS.iter().find(|schema| schema.domain == node.domain && schema.kind == node.kind)
}

/// Whether a region may hold such a node. Only its domain and kind are read.
pub fn is_known(node: &Node) -> bool {
    node.quantized_op().is_some() || schema_of(node).is_some()
}

/// Whether the GPU gains more on such a node than the copies to it cost.
pub fn is_heavy(node: &Node) -> bool {
    node.quantized_op().is_some() || node.kind == "GroupQueryAttention"
}

pub fn check(graph: &Graph, index: usize, options: &Options) -> Result<Operation> {
    let node = &graph.nodes[index];
    graph.expect_unreplaced(node.inputs.iter().flatten().copied())?;
    if node.quantized_op().is_some() {
        return layer::check_quantized(graph, index, options);
    }
    let schema = schema_of(node).ok_or_else(|| Error::Unsupported("we have no kernel for this operator".into()))?;
    if !schema.versions.contains(&node.version) {
        return Err(Error::Unsupported(format!("its schema of opset {} is not supported", node.version)));
    }
    if let Some(name) = node.attributes.0.keys().find(|name| !schema.attributes.contains(&name.as_str())) {
        return Err(Error::Unsupported(format!("attribute {name} is unknown")));
    }
    let node = Stated { graph, index, node };
    let uses_tensor_cores = matches!(schema.kind, "MatMul" | "GroupQueryAttention");
    if uses_tensor_cores && options.asks_for_f32() && node.float(&[0]) == Ok(Float::F32) {
        return Err(Error::Unsupported("a GPU's tensor cores round f32, which accuracy_level=1 forbids".into()));
    }
    (schema.check)(&node)
}
