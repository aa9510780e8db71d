//! The check of a whole node, and of the activations that reach it.

use super::node::Named;
use super::shape::product;
use super::{Dims, Element, Node, Op, Options, Shape, dense, moe};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::problem;
use crate::quant::Projection;

/// A problem with views of its weights. A view may be read only if the node had the bytes of every weight.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "one lives for the length of one call")]
pub(super) enum Checked<'a> {
    Dense(problem::Dense, Projection<'a>),
    Moe(problem::Moe, Projection<'a>, Projection<'a>),
}

/// Checks all that is known about `node`. A node that is both malformed and unsupported is `Invalid`.
pub fn check(node: &Node, options: &Options) -> Result<()> {
    check_alone(node, options).map_err(|error| error.within(node))
}

/// Likewise, for a caller that names the node itself.
pub fn check_alone(node: &Node, options: &Options) -> Result<()> {
    analyse(node, options).map(drop)
}

/// Whether `node` is declined for an attribute value that no schema known to us has.
pub fn has_unknown_value(node: &Node) -> bool {
    let options = Options::default();
    let parsed = match node.op {
        Op::MatMulNBits => dense::Settings::parse(node, &options).map(drop),
        Op::QMoE | Op::MoE => moe::Settings::parse(node, &options).map(drop),
    };
    expect_known_names(node).is_ok() && matches!(parsed, Err(Error::Unsupported(_)))
}

/// Whether `node` has f32 activations at `accuracy_level=1`. Every GPU kernel would round them.
pub fn needs_cpu(node: &Node, options: &Options) -> bool {
    let is_f32 = node.inputs.iter().flatten().next().is_some_and(|x| x.element == Element::Float(Float::F32));
    is_f32 && options.accuracy_level.or(node.attributes.int("accuracy_level").ok().flatten()) == Some(1)
}

/// `None` if the problem's sizes depend on the shapes of weights that are not known yet.
pub(super) fn analyse<'a>(node: &'a Node, options: &Options) -> Result<Option<Checked<'a>>> {
    expect_known_names(node)?;
    match node.op {
        Op::MatMulNBits => dense::check(node, options).map(Some),
        Op::QMoE | Op::MoE => moe::check(node, options),
    }
}

fn expect_known_names(node: &Node) -> Result<()> {
    if let Some(index) = (node.op.inputs().len()..node.inputs.len()).find(|&index| node.inputs[index].is_some()) {
        return Err(Error::Unsupported(format!("input {index} is unknown")));
    }
    node.attributes.expect_known_names(node.op)
}

/// Checks that activations have rows of `width` elements, and counts the rows if the shape says how many.
pub(super) fn count_rows(x: Named, width: usize) -> Result<Option<usize>> {
    let Some(shape) = &x.input.shape else { return Ok(None) };
    match shape.0.split_last() {
        Some((last, lead)) if last.is_none_or(|last| last == width) => {
            let lead: Option<Dims> = lead.iter().copied().collect();
            lead.map(|lead| product(format_args!("input {}", x.name), &lead)).transpose()
        }
        _ => Err(x.mismatch(format_args!("shape [..., {width}]"), shape)),
    }
}

/// Checks logits or router weights: a row per token and a column per expert.
pub(super) fn expect_routing(routing: Named, element: Element, tokens: Option<usize>, experts: usize) -> Result<()> {
    routing.expect_element(element)?;
    let expected = Shape(Dims::from_slice(&[tokens, Some(experts)]));
    match &routing.input.shape {
        Some(found) if !found.agrees_with(&expected) => {
            Err(routing.mismatch(format_args!("shape {expected} (tokens, experts)"), found))
        }
        _ => Ok(()),
    }
}
