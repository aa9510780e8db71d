//! What the runtime is told about each custom op.

use std::ffi::{CStr, CString, c_char, c_int};

use super::{kernel, shape};
use crate::float::Float;
use crate::ops::Op;
use crate::ort::{self, Api, Exported, c_string, onnx_type, sys};

/// The runtime's provider that a custom op runs within.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Host {
    Cpu,
    Cuda,
}

impl Host {
    pub const fn name(self) -> &'static CStr {
        match self {
            Self::Cpu => c"CPUExecutionProvider",
            Self::Cuda => c"CUDAExecutionProvider",
        }
    }
}

pub(super) struct Definition {
    pub api: Api,
    pub op: Op,
    pub host: Host,
    name: CString,
    /// The type of the activations and the output. `None` declares no inputs or outputs at all.
    pub float: Option<Float>,
    opset: c_int,
}

impl Definition {
    pub fn typed(api: Api, op: Op, hosts: &[Host]) -> Vec<Self> {
        let of_host = |&host| {
            [Float::F32, Float::F16, Float::Bf16].map(|float| Self {
                api,
                op,
                host,
                name: c_string(op.name()),
                float: Some(float),
                opset: 1,
            })
        };
        hosts.iter().flat_map(of_host).collect()
    }

    pub fn bare(api: Api, op: Op) -> Vec<Self> {
        [1000, 1].map(|opset| Self { api, op, host: Host::Cpu, name: c_string(op.name()), float: None, opset }).into()
    }
}

impl Exported for Definition {
    type Table = sys::OrtCustomOp;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtCustomOp {
            version: self.api.version,
            GetName: Some(name),
            GetExecutionProviderType: Some(provider),
            GetStartVersion: Some(opset),
            GetEndVersion: Some(opset),
            GetInputTypeCount: Some(input_count),
            GetInputType: Some(input_type),
            GetInputCharacteristic: Some(characteristic),
            GetInputMemoryType: Some(input_memory),
            GetOutputTypeCount: Some(output_count),
            GetOutputType: Some(input_type),
            GetOutputCharacteristic: Some(characteristic),
            InferOutputShapeFn: Some(shape::infer),
            CreateKernelV2: Some(kernel::create),
            KernelComputeV2: Some(kernel::compute),
            KernelDestroy: Some(kernel::destroy),
            ..Default::default()
        }
    }
}

/// Defines a callback that only reads the definition.
macro_rules! getter {
    ($(#[$doc:meta])* fn $name:ident($this:ident $(, $index:ident)?) -> $result:ty $body:block) => {
        $(#[$doc])*
        unsafe extern "C" fn $name($this: *const sys::OrtCustomOp $(, $index: usize)?) -> $result {
            // SAFETY: the table's contract.
            let $this = unsafe { ort::state::<Definition>($this) };
            $body
        }
    };
}

getter! { fn name(this) -> *const c_char { this.name.as_ptr() } }
getter! { fn provider(this) -> *const c_char { this.host.name().as_ptr() } }
getter! { fn opset(this) -> c_int { this.opset } }
getter! { fn input_count(this) -> usize { this.float.map_or(0, |_| this.op.inputs().len()) } }
getter! { fn output_count(this) -> usize { this.float.map_or(0, |_| 1) } }

getter! {
    /// Only the first input and the output are typed: `ops` checks the rest, and says more when it refuses.
    fn input_type(this, index) -> sys::ONNXTensorElementDataType {
        this.float.filter(|_| index == 0).map_or(sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, onnx_type)
    }
}

getter! {
    /// On the device the runtime would keep its copy of each weight beside ours.
    fn input_memory(this, index) -> sys::OrtMemType {
        if this.host == Host::Cuda && this.op.is_weight(index) { sys::OrtMemTypeCPUInput } else { sys::OrtMemTypeDefault }
    }
}

extern "C" fn characteristic(_: *const sys::OrtCustomOp, index: usize) -> sys::OrtCustomOpInputOutputCharacteristic {
    if index == 0 { sys::INPUT_OUTPUT_REQUIRED } else { sys::INPUT_OUTPUT_OPTIONAL }
}
