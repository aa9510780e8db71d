//! Tensors and their declared types, in the terms of `ops`.

use std::cell::RefCell;
use std::ptr;

use super::{Api, array, call, fetch, function, sys};
use crate::backend::Pointer;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::{Element, Input, Shape, Tensor};

/// Newer than the headers that the bindings come from, and not the number that ONNX gives it.
pub const FLOAT8E8M0: sys::ONNXTensorElementDataType = 26;

pub const fn onnx_type(float: Float) -> sys::ONNXTensorElementDataType {
    match float {
        Float::F32 => sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        Float::F16 => sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        Float::Bf16 => sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
    }
}

pub(super) fn element(number: sys::ONNXTensorElementDataType) -> Element {
    match number {
        FLOAT8E8M0 => Element::E8m0,
        // The runtime numbers these differently from ONNX too.
        sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 => Element::U2,
        sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 => Element::I2,
        _ => Element::of_onnx(number),
    }
}

thread_local!(static FAILED_ALLOCATION: RefCell<Option<Error>> = RefCell::default());

/// Keeps the cause for whoever first touches the tensor.
pub fn note_failed_allocation(error: Error) {
    FAILED_ALLOCATION.set(Some(error));
}

/// Where a tensor is and what it holds. Its address is not null unless it is empty.
///
/// # Safety
/// `value` is a live value that holds something.
pub unsafe fn tensor(api: Api, value: *const sys::OrtValue) -> Result<Tensor> {
    // SAFETY: the caller's promise; all that is read belongs to the value.
    unsafe {
        let (mut number, mut dims) = (0, ptr::null());
        let rank = fetch!(api, GetTensorElementTypeAndShapeDataReference(value, &mut number, &mut dims))?;
        let dims = array(dims, rank).iter().map(|&dim| dim as usize).collect();
        let bytes = fetch!(api, GetTensorSizeInBytes(value))?;
        let address = Pointer(fetch!(api, GetTensorData(value))?.expose_provenance());
        if address.0 == 0 && bytes > 0 {
            // An allocator can only return null, and the runtime wraps that in a tensor all the same.
            let plain = || Error::OutOfMemory(format!("out of memory on the GPU: a tensor needs {bytes} bytes"));
            return Err(FAILED_ALLOCATION.with_borrow(Clone::clone).unwrap_or_else(plain));
        }
        let (memory, mut device_type) = (fetch!(api, GetTensorMemoryInfo(value))?, 0);
        function!(api, MemoryInfoGetDeviceType)(memory, &mut device_type);
        let on_host = device_type == sys::OrtMemoryInfoDeviceType_CPU
            || function!(api, MemoryInfoGetDeviceMemType)(memory) == sys::OrtDeviceMemoryType_HOST_ACCESSIBLE;
        Ok(Tensor { element: element(number), dims, address, bytes, on_host })
    }
}

/// A weight with its bytes.
///
/// # Safety
/// As [`tensor`], and the value outlives `'a`.
pub(super) unsafe fn weight<'a>(api: Api, value: *const sys::OrtValue) -> Result<Input<'a>> {
    // SAFETY: the caller's promise; the bytes are read only if they are the host's.
    unsafe {
        let tensor = tensor(api, value)?;
        if !tensor.on_host && tensor.bytes > 0 {
            return Err(Error::Runtime("ONNX Runtime has placed a weight on the device instead of the host".into()));
        }
        let bytes = array(tensor.address.0 as *const u8, tensor.bytes);
        Ok(Input { element: tensor.element, shape: Some(Shape::of(&tensor.dims)), bytes: Some(bytes) })
    }
}

/// What the graph declares about an input.
///
/// # Safety
/// `type_info` is null or live.
pub(super) unsafe fn declared(api: Api, type_info: *const sys::OrtTypeInfo) -> Result<Input<'static>> {
    // SAFETY: the caller's promise; `info` is part of `type_info`.
    unsafe {
        let info = if type_info.is_null() { ptr::null() } else { fetch!(api, CastTypeInfoToTensorInfo(type_info))? };
        if info.is_null() {
            return Ok(Input {
                element: element(sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED),
                shape: None,
                bytes: None,
            });
        }
        let shape = function!(api, TensorTypeAndShape_HasShape)(info).then(|| dimensions(api, info)).transpose()?;
        let shape = shape.map(|dims| Shape(dims.into_iter().map(|dim| usize::try_from(dim).ok()).collect()));
        Ok(Input { element: element(fetch!(api, GetTensorElementType(info))?), shape, bytes: None })
    }
}

/// Symbolic dimensions are -1.
///
/// # Safety
/// `info` is live.
pub(super) unsafe fn dimensions(api: Api, info: *const sys::OrtTensorTypeAndShapeInfo) -> Result<Vec<i64>> {
    // SAFETY: the caller's promise.
    unsafe {
        let mut dims = vec![0; fetch!(api, GetDimensionsCount(info))?];
        call!(api, GetDimensions(info, dims.as_mut_ptr(), dims.len()))?;
        Ok(dims)
    }
}
