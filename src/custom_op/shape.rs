//! The output's shape, for the schemas that we put in place of the runtime's.

use std::ffi::CString;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::definition::Definition;
use crate::error::Result;
use crate::ops::Op;
use crate::ort::{Api, Owned, c_string, call, dimensions, fetch, function, method, sys, text};

pub(super) unsafe extern "C" fn infer(
    this: *const sys::OrtCustomOp,
    context: *mut sys::OrtShapeInferContext,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract; `input` belongs to the context, and `output` copies what it is given.
    unsafe {
        method(this, |&Definition { api, op, .. }: &Definition| {
            let input = fetch!(api, ShapeInferContext_GetInputTypeShape(context, 0))?;
            let mut dims = dimensions(api, input)?;
            // An unknown rank reads as a scalar, which no valid node has.
            let Some(last) = dims.len().checked_sub(1) else { return Ok(()) };
            let mut names = vec![ptr::null(); dims.len()];
            call!(api, GetSymbolicDimensions(input, names.as_mut_ptr(), names.len()))?;
            if op == Op::MatMulNBits {
                (dims[last], names[last]) = (output_width(api, context).unwrap_or(-1), ptr::null());
            }
            let names: Vec<_> = dims.iter().zip(names).map(|(&dim, name)| dimension_name(dim, &text(name))).collect();
            let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();

            let output = fetch!(api, CreateTensorTypeAndShapeInfo())?;
            let _release = Owned::new(output, function!(api, ReleaseTensorTypeAndShapeInfo));
            call!(api, SetTensorElementType(output, fetch!(api, GetTensorElementType(input))?))?;
            call!(api, SetDimensions(output, dims.as_ptr(), dims.len()))?;
            call!(api, SetSymbolicDimensions(output, names.as_mut_ptr(), names.len()))?;
            call!(api, ShapeInferContext_SetOutputTypeShape(context, 0, output))
        })
    }
}

/// The attribute `N`. If it is missing or wrong, the kernel says so when it is created.
unsafe fn output_width(api: Api, context: *const sys::OrtShapeInferContext) -> Result<i64> {
    let mut width = 0_i64;
    // SAFETY: the caller's context is live, and the read is given the length of its buffer.
    unsafe {
        let attribute = fetch!(api, ShapeInferContext_GetAttribute(context, c"N".as_ptr()))?;
        fetch!(api, ReadOpAttr(attribute, sys::ORT_OP_ATTR_INT, (&raw mut width).cast(), size_of::<i64>()))?;
    }
    Ok(width)
}

/// The API would store an unknown dimension without a name as the size -1, so such a one gets a name of its own.
fn dimension_name(dim: i64, name: &str) -> CString {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if dim < 0 && name.is_empty() {
        return c_string(&format!("nibble_unknown_{}", NEXT.fetch_add(1, Ordering::Relaxed)));
    }
    c_string(name)
}
