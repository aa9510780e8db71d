//! `SimplifiedLayerNormalization` and `SkipSimplifiedLayerNormalization`: the RMS norm, alone or after a sum.

use super::stated::{Stated, axis_of, expect_dims, float_of, int32};
use super::{Operation, Router};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, type_code};
use crate::ops::{Shape, Tensor, product};

const SUM_OUTPUT: usize = 3;

pub struct Norm {
    has_skip: bool,
    /// The first of those that are normalized.
    axis: i64,
    epsilon: f32,
    /// Of the input and the skip.
    scales: [f32; 2],
    pub router: Option<Box<Router>>,
}

pub fn check(node: &Stated) -> Result<Operation> {
    node.expect_only(2, &[0])?;
    node.float(&[0, 1])?;
    node.node.attributes.int_among("stash_type", 1, &[1])?;
    let (axis, epsilon) = (node.int("axis", -1)?, node.node.attributes.float("epsilon", 1e-5)?);
    expect_plain_scale(node.input(0)?.known.shape.as_ref(), node.input(1)?.known.shape.as_ref(), axis)?;
    Ok(Operation::Norm(Norm { has_skip: false, axis, epsilon, scales: [1.0; 2], router: None }))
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

pub fn check_with_skip(node: &Stated) -> Result<Operation> {
    node.expect_only(4, &[0, SUM_OUTPUT])?;
    node.float(&[0, 1, 2, 3])?;
    let epsilon = node.node.attributes.float("epsilon", 1e-12)?;
    Ok(Operation::Norm(Norm { has_skip: true, axis: -1, epsilon, scales: [1.0; 2], router: None }))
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

    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let (input, gain) = (step.tensor(0)?, step.tensor(self.gain())?);
        let (skip, bias) = (self.has_skip.then(|| step.tensor(1)).transpose()?, step.optional(3));
        let (lead, normalized) = input.dims.split_at(axis_of(self.axis, input.dims.len())?);
        expect_dims(if self.has_skip { "gamma" } else { "scale" }, &gain.dims, normalized)?;
        bias.iter().try_for_each(|bias| expect_dims("bias", &bias.dims, normalized))?;
        let skip_rows = skip.as_ref().map_or(Ok(1), |skip| skip_rows(&input, skip))?;
        let (float, rows, width) = (float_of(&input), product("the input", lead)?, product("the input", normalized)?);
        let (output, sum) = (step.output(0, float, &input.dims)?, step.output(SUM_OUTPUT, float, &input.dims)?);
        let address = |tensor: Option<Tensor>| tensor.map_or(Pointer::NULL, |tensor| tensor.address);
        let norm = abi::Norm {
            input: input.address,
            skip: address(skip),
            bias: address(bias),
            gain: gain.address,
            output,
            sum,
            router: Pointer::NULL,
            logits: Pointer::NULL,
            rows: rows as i64,
            skip_rows: skip_rows as i64,
            width: int32("the width", width)?,
            graph_type: type_code(float),
            input_scale: self.scales[0],
            skip_scale: self.scales[1],
            epsilon: self.epsilon,
            experts: 0,
        };
        match &self.router {
            Some(router) => router.plan(step, &input, norm)?,
            None if input.bytes > 0 => step.launch(Kernel::Norm(norm)),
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
