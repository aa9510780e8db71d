//! The output's shape, for the schemas that we put in place of the runtime's.

use super::definition::Definition;
use crate::ops::Op;
use crate::ort::{Inference, method, sys};

pub(super) unsafe extern "C" fn infer(
    this: *const sys::OrtCustomOp,
    context: *mut sys::OrtShapeInferContext,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |&Definition { api, op, .. }: &Definition| {
            let inference = Inference::new(api, context)?;
            let node = inference.node(op)?;
            let Some(mut shape) = node.shape_of(0).cloned() else { return Ok(()) };
            let mut shared = shape.0.len();
            if op == Op::MatMulNBits {
                shared -= 1;
                // If it is missing or wrong, the kernel says so when it is created.
                shape.0[shared] = node.attributes.size("N", None).ok();
            }
            inference.set_output(0, &shape, 0, shared)
        })
    }
}
