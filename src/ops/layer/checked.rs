//! The check of a whole quantized node, and of the activations that reach it.

use super::{dense, moe};
use crate::backend::LayerSpec;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::node::Named;
use crate::ops::shape::product;
use crate::ops::{Dims, Element, Node, Op, Options, Shape};

/// Whether `node` is declined for an attribute value that no schema known to us has.
pub fn has_unknown_value(node: &Node) -> bool {
    let options = Options::default();
    let parsed = match node.op {
        Op::MatMulNBits => dense::Settings::parse(node, &options).map(drop),
        _ => moe::Settings::parse(node, &options).map(drop),
    };
    node.expect_known_names().is_ok() && matches!(parsed, Err(Error::Unsupported(_)))
}

/// Whether `node` has f32 activations at `accuracy_level=1`, which must then keep all of their bits.
pub fn needs_exact_f32(node: &Node, options: &Options) -> bool {
    let is_f32 = node.inputs.iter().flatten().next().is_some_and(|x| x.element == Element::Float(Float::F32));
    is_f32 && options.accuracy_level.or(node.attributes.int("accuracy_level").ok().flatten()) == Some(1)
}

/// `None` if the problem's sizes depend on the shapes of weights that are not known yet.
pub(super) fn analyse<'a>(node: &'a Node, options: &Options) -> Result<Option<LayerSpec<'a>>> {
    match node.op {
        Op::MatMulNBits => dense::check(node, options).map(Some),
        _ => moe::check(node, options),
    }
}

/// Checks that activations have rows of `width` elements, and counts the rows if the shape says how many.
pub(in crate::ops) fn count_rows(x: Named, width: usize) -> Result<Option<usize>> {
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
