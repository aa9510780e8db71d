//! A `MatMulNBits` whose `B` turns out to be empty in a run. The schema makes that no projection: the output is the bias.
#![allow(unsafe_code, reason = "the output is an address, which may be a device's")]

use super::checked::count_rows;
use super::node::Named;
use super::{Call, Input, MISPLACED, Node, Op, Shape, Target, with_width};
use crate::error::{Error, Result};
use crate::gpu::Pointer;
use crate::quant::zeroed;

const B: usize = 1;
const BIAS: usize = 5;

pub(super) fn is_omitted(node: &Node, call: &impl Call) -> Result<bool> {
    let is_empty = |codes: Input| codes.bytes.is_some_and(<[u8]>::is_empty);
    Ok(node.op == Op::MatMulNBits && call.weight(B)?.is_some_and(is_empty))
}

pub(super) fn run(node: &Node, target: Target, call: &impl Call) -> Result<()> {
    let (n, k) = (node.attributes.size("N", None)?, node.attributes.size("K", None)?);
    let x = call.activation(0)?.ok_or_else(|| Error::Invalid("input A is missing".into()))?;
    let input = Input { element: x.element, shape: Some(Shape::of(&x.dims)), bytes: None };
    count_rows(Named { name: "A", input: &input }, k)?;
    let y = call.output(0, &with_width(&x.dims, n))?;
    let mut rows = zeroed::<u8>(y.bytes)?;
    if let Some(input) = call.weight(BIAS)? {
        let bias = Named { name: "bias", input: &input };
        bias.expect_element(y.element)?;
        bias.expect_shape(&[&[n]])?;
        rows.chunks_mut(bias.bytes().len()).for_each(|row| row.copy_from_slice(bias.bytes()));
    }
    let from = Pointer(rows.as_ptr().expose_provenance());
    // SAFETY: the promise of `Call`, and `rows` has the output's size.
    unsafe {
        match target {
            _ if y.bytes == 0 => {}
            _ if y.on_host => rows.as_ptr().copy_to_nonoverlapping(y.address.0 as *mut u8, y.bytes),
            Target::Gpu(device) => device.copy_and_wait(call.stream()?, [(y.address, from, y.bytes)].into_iter())?,
            Target::Cpu => return Err(Error::Runtime(MISPLACED.into())),
        }
    }
    Ok(())
}
