//! Shape inference for the schemas that the runtime gets from us.

use std::ffi::CString;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::graph::read_attribute;
use super::value::{dimensions, element};
use super::{Api, Owned, c_string, call, fetch, function, sys, text};
use crate::error::Result;
use crate::ops::{Attributes, Input, Node, Op, Shape};

/// One node, while the runtime asks for its outputs.
pub struct Inference {
    api: Api,
    context: *mut sys::OrtShapeInferContext,
    /// One that is omitted is null, or has no type.
    inputs: Vec<*const sys::OrtTensorTypeAndShapeInfo>,
}

impl Inference {
    /// # Safety
    /// `context` outlives it.
    pub unsafe fn new(api: Api, context: *mut sys::OrtShapeInferContext) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let input = |place| {
                fetch!(api, ShapeInferContext_GetInputTypeShape(context, place))
                    .map_or(ptr::null(), <*mut _>::cast_const)
            };
            let inputs = (0..fetch!(api, ShapeInferContext_GetInputCount(context))?).map(input).collect();
            Ok(Self { api, context, inputs })
        }
    }

    /// Its inputs, and those of its attributes that `op` knows.
    pub fn node(&self, op: Op) -> Result<Node<'static>> {
        let (api, mut attributes) = (self.api, Attributes::default());
        for name in op.attributes() {
            // SAFETY: the context is live, and so is its attribute.
            unsafe {
                let found = fetch!(api, ShapeInferContext_GetAttribute(self.context, c_string(name).as_ptr()));
                if let Some(attribute) = found.ok().filter(|attribute| !attribute.is_null()) {
                    attributes.0.insert(name.into(), read_attribute(api, attribute)?);
                }
            }
        }
        let inputs = self.inputs.iter().map(|&info| self.input(info)).collect::<Result<_>>()?;
        Ok(Node { op, name: String::new(), output: String::new(), attributes, inputs, outputs: vec![], widened: false })
    }

    fn input(&self, info: *const sys::OrtTensorTypeAndShapeInfo) -> Result<Option<Input<'static>>> {
        if info.is_null() {
            return Ok(None);
        }
        // SAFETY: `info` belongs to the context.
        let (dims, number) = unsafe { (dimensions(self.api, info)?, fetch!(self.api, GetTensorElementType(info))?) };
        if number == sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED {
            return Ok(None);
        }
        // An unknown rank reads as a scalar, from which no output's shape follows.
        let shape = (!dims.is_empty()).then(|| Shape(dims.iter().map(|&dim| usize::try_from(dim).ok()).collect()));
        Ok(Some(Input { element: element(number), shape, bytes: None }))
    }

    /// Gives the output at `place` the type of the input at `like`, which is present. Of its first `shared` axes, one
    /// of unknown size is that input's. It fails if the node has no such output.
    pub fn set_output(&self, place: usize, shape: &Shape, like: usize, shared: usize) -> Result<()> {
        let (api, input) = (self.api, self.inputs[like]);
        // SAFETY: `input` belongs to the context, and `output` copies what it is given.
        unsafe {
            let mut known = vec![ptr::null(); fetch!(api, GetDimensionsCount(input))?];
            call!(api, GetSymbolicDimensions(input, known.as_mut_ptr(), known.len()))?;
            known.truncate(shared);
            let name = |(axis, size): (usize, &Option<usize>)| match size {
                Some(_) => CString::default(),
                None => dimension_name(&known.get(axis).map(|&name| text(name)).unwrap_or_default()),
            };
            let names = Vec::from_iter(shape.0.iter().enumerate().map(name));
            let mut names = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
            let dims = Vec::from_iter(shape.0.iter().map(|size| size.map_or(-1, |size| size as i64)));

            let output = fetch!(api, CreateTensorTypeAndShapeInfo())?;
            let _release = Owned::new(output, function!(api, ReleaseTensorTypeAndShapeInfo));
            call!(api, SetTensorElementType(output, fetch!(api, GetTensorElementType(input))?))?;
            call!(api, SetDimensions(output, dims.as_ptr(), dims.len()))?;
            call!(api, SetSymbolicDimensions(output, names.as_mut_ptr(), names.len()))?;
            call!(api, ShapeInferContext_SetOutputTypeShape(self.context, place, output))
        }
    }
}

/// The API would store an unknown dimension without a name as the size -1, so such a one gets a name of its own.
fn dimension_name(name: &str) -> CString {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if name.is_empty() {
        return c_string(&format!("nibble_unknown_{}", NEXT.fetch_add(1, Ordering::Relaxed)));
    }
    c_string(name)
}
