//! A `MatMulNBits` whose `B` turns out to be empty in a run. The schema makes that no projection: the output is the bias.
#![allow(unsafe_code, reason = "the output is an address")]

use super::Call;
use crate::backend::{Backend, Context, Pointer, Transfer};
use crate::error::{Error, Result};
use crate::ops::layer::{BIAS, dense_output_dims, expect_bias};
use crate::ops::{Input, Node, Op};
use crate::quant::zeroed;

const B: usize = 1;

pub(super) fn is_omitted(node: &Node, call: &dyn Call) -> Result<bool> {
    let is_empty = |codes: Input| codes.bytes.is_some_and(<[u8]>::is_empty);
    Ok(node.op == Op::MatMulNBits && call.weight(B)?.is_some_and(is_empty))
}

pub(super) fn run(node: &Node, backend: &dyn Backend, call: &dyn Call, context: &Context) -> Result<()> {
    let x = call.activation(0)?.ok_or_else(|| Error::Invalid("input A is missing".into()))?;
    let y = call.output(0, &dense_output_dims(node, &x)?)?;
    let mut rows = zeroed::<u8>(y.bytes)?;
    if let Some(bias) = call.weight(BIAS)? {
        expect_bias(&bias, y.element, node.attributes.size("N", None)?)?;
        let bias = bias.bytes.unwrap_or_default();
        rows.chunks_mut(bias.len()).for_each(|row| row.copy_from_slice(bias));
    }
    // SAFETY: the promise of `Call`, and `rows` has the output's size.
    unsafe { backend.transfer(context, &[Transfer { to: y.address, from: Pointer::of(&rows[..]), bytes: y.bytes }]) }
}
