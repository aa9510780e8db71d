//! `SimplifiedLayerNormalization` and `SkipSimplifiedLayerNormalization`: the RMS norm, alone or after a sum.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{axis_of, expect_dims, int32};
use super::{Loader, Node, Operator, Router, Setup, Shape, Tensor, product};
use crate::backend::{Kernel, Pointer, abi, type_code};
use crate::error::{Error, Result};

pub const NORM: Schema =
    Schema { attributes: &[&["axis", "epsilon", "stash_type"]], ..Schema::onnx(1..=1, &["X", "scale"], check) };
pub const SKIP_NORM: Schema =
    Schema { attributes: &[&["epsilon"]], ..Schema::microsoft(&["input", "skip", "gamma", "bias"], check_with_skip) };
const SUM_OUTPUT: usize = 3;

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Norm {
    fn name(&self) -> &'static str {
        "norm"
    }
}

pub struct Norm {
    has_skip: bool,
    /// The first of those that are normalized.
    axis: i64,
    epsilon: f32,
    /// Of the input and the skip.
    scales: [f32; 2],
    pub router: Option<Box<Router>>,
}

fn check(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0])?;
    node.float(&[0, 1])?;
    node.attributes.int_among("stash_type", 1, &[1])?;
    let (axis, epsilon) = (node.int("axis", -1)?, node.attributes.float("epsilon", 1e-5)?);
    expect_plain_scale(node.input(0)?.input.shape.as_ref(), node.input(1)?.input.shape.as_ref(), axis)?;
    Ok(Box::new(Norm { has_skip: false, axis, epsilon, scales: [1.0; 2], router: None }))
}

/// The schema lets the scale broadcast, which no decoder uses. So each of its sizes that could be 1 must be the input's.
fn expect_plain_scale(input: Option<&Shape>, scale: Option<&Shape>, axis: i64) -> Result<()> {
    let scale = scale.ok_or_else(|| Error::Unsupported("the shape of the scale is unknown".into()))?;
    let normalized = match input {
        Some(input) => &input.0[axis_of(axis, input.0.len())?..],
        None if axis == -1 => &[None],
        None => return Err(Error::Unsupported("the rank of the input is unknown".into())),
    };
    let is_plain = |(size, own): (&Option<usize>, &Option<usize>)| match size {
        Some(_) => own == size,
        None => own.is_some_and(|own| own != 1),
    };
    if normalized.len() != scale.0.len() || !normalized.iter().zip(&scale.0).all(is_plain) {
        return Err(Error::Unsupported(format!("a scale of shape {scale} may not be that of the normalized axes")));
    }
    Ok(())
}

fn check_with_skip(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0, SUM_OUTPUT])?;
    node.float(&[0, 1, 2, 3])?;
    let epsilon = node.attributes.float("epsilon", 1e-12)?;
    Ok(Box::new(Norm { has_skip: true, axis: -1, epsilon, scales: [1.0; 2], router: None }))
}

impl Norm {
    /// From now on the input, or the skip, is multiplied by `factor` first.
    pub fn take_scale(&mut self, side: usize, factor: f32) -> Option<()> {
        self.has_skip.then(|| self.scales[side] *= factor)
    }

    /// The place of the gain among the inputs.
    pub fn gain(&self) -> usize {
        1 + usize::from(self.has_skip)
    }
}

impl Operator for Norm {
    /// The nodes are the norm, then any router.
    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        self.router.as_mut().map_or(Ok(()), |router| router.load(&nodes[1..], loader))
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let input = planner.tensor(0)?;
        let skip = self.has_skip.then(|| planner.tensor(1)).transpose()?;
        let gain = planner.tensor(self.gain())?;
        let bias = planner.optional(3);
        let (lead, normalized) = input.dims.split_at(axis_of(self.axis, input.dims.len())?);
        expect_dims(if self.has_skip { "gamma" } else { "scale" }, &gain.dims, normalized)?;
        bias.iter().try_for_each(|bias| expect_dims("bias", &bias.dims, normalized))?;
        let skip_rows = skip.as_ref().map_or(Ok(1), |skip| skip_rows(&input, skip))?;
        let float = input.float();
        let norm = abi::Norm {
            input: input.address,
            skip: skip.map_or(Pointer::NULL, |skip| skip.address),
            bias: planner.address(3),
            gain: gain.address,
            output: planner.output(0, float, &input.dims)?,
            sum: planner.output(SUM_OUTPUT, float, &input.dims)?,
            router: Pointer::NULL,
            logits: Pointer::NULL,
            rows: product("the input", lead)? as i64,
            skip_rows: skip_rows as i64,
            width: int32("the width", product("the input", normalized)?)?,
            type_: type_code(float),
            input_scale: self.scales[0],
            skip_scale: self.scales[1],
            epsilon: self.epsilon,
            precedes_layer: 0,
            experts: 0,
        };
        match &self.router {
            Some(router) => router.plan(planner, &input, norm)?,
            None if input.bytes > 0 => planner.launch(norm),
            None => {}
        }
        Ok(())
    }
}

/// The skip has the input's shape, or one sequence's for all of a batch.
fn skip_rows(input: &Tensor, skip: &Tensor) -> Result<usize> {
    let is_shared = match input.dims[..] {
        [_, tokens, width] => skip.dims[..] == [tokens, width] || skip.dims[..] == [1, tokens, width],
        _ => false,
    };
    if !is_shared {
        expect_dims("skip", &skip.dims, &input.dims)?;
    }
    product("input skip", &skip.dims[..skip.dims.len() - 1])
}
