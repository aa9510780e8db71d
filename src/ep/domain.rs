//! Tells the runtime of our own operators, so that it loads a graph that has them. They run in regions.

use std::ffi::{CStr, c_char, c_void};

use crate::error::{Error, Result};
use crate::ops::Op;
use crate::ort::{Api, Domain, Exported, call, export, method, sys};

pub(super) fn own_domain(api: Api) -> Result<*mut sys::OrtCustomOpDomain> {
    static DOMAIN: Domain = Domain::named(Op::OWN_DOMAIN);
    // SAFETY: the domain is live, and the definition is never released.
    DOMAIN.of(api, |domain| unsafe { call!(api, CustomOpDomain_Add(domain, export(Sample { api }))) })
}

struct Sample {
    api: Api,
}

impl Exported for Sample {
    type Table = sys::OrtCustomOp;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtCustomOp {
            version: self.api.version,
            GetName: Some(name),
            GetExecutionProviderType: Some(provider),
            GetInputTypeCount: Some(input_count),
            GetInputType: Some(input_type),
            GetInputCharacteristic: Some(required),
            GetInputMemoryType: Some(default_memory),
            GetOutputTypeCount: Some(output_count),
            GetOutputType: Some(bytes),
            GetOutputCharacteristic: Some(required),
            CreateKernelV2: Some(refuse),
            ..Default::default()
        }
    }
}

type This = *const sys::OrtCustomOp;

extern "C" fn name(_: This) -> *const c_char {
    const NAME: &CStr = c"NibbleSample";
    NAME.as_ptr()
}

/// The runtime's CPU provider, which gets the node only if none of ours has taken it.
extern "C" fn provider(_: This) -> *const c_char {
    std::ptr::null()
}

extern "C" fn input_count(_: This) -> usize {
    Op::NibbleSample.inputs().len()
}

extern "C" fn output_count(_: This) -> usize {
    3
}

extern "C" fn input_type(this: This, index: usize) -> sys::ONNXTensorElementDataType {
    if index == 0 { sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED } else { bytes(this, index) }
}

extern "C" fn bytes(_: This, _: usize) -> sys::ONNXTensorElementDataType {
    sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8
}

extern "C" fn required(_: This, _: usize) -> sys::OrtCustomOpInputOutputCharacteristic {
    sys::INPUT_OUTPUT_REQUIRED
}

extern "C" fn default_memory(_: This, _: usize) -> sys::OrtMemType {
    sys::OrtMemTypeDefault
}

unsafe extern "C" fn refuse(
    this: This,
    _: *const sys::OrtApi,
    _: *const sys::OrtKernelInfo,
    _: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    let cause = "NibbleSample runs only where Nibble's CPU or CUDA provider takes whole decoders";
    // SAFETY: the table's contract.
    unsafe { method(this.cast_mut(), |_: &Sample| Err(Error::Unsupported(cause.into()))) }
}
