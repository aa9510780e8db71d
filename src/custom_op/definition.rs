//! What the runtime is told about each custom op.

use std::ffi::{CStr, CString, c_char, c_int};

use super::{kernel, shape};
use crate::float::Float;
use crate::ops::Op;
use crate::ort::{self, Api, Exported, FLOAT8E8M0, c_string, onnx_type, sys};

const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::Bf16];
/// The first release that we know to have MXFP4's scales. Naming a type that a release lacks fails every session.
const E8M0_RELEASE: u32 = 30;
/// ONNX's number for that type, which is not the runtime's. We list both, so that either reading finds it.
const ONNX_FLOAT8E8M0: Type = 24;

type Type = sys::ONNXTensorElementDataType;

const ANY_TYPE: Type = sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;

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
    /// The types of the nodes that it runs.
    activations: Float,
    scales: Type,
}

impl Definition {
    /// Their schema replaces the runtime's, which then accepts any attribute, and cannot list them for us.
    pub fn all(api: Api, op: Op, hosts: &[Host]) -> Vec<Self> {
        let mut definitions = Vec::new();
        for scales in scale_types(api, op) {
            for activations in FLOATS {
                let define = |&host| Self { api, op, host, name: c_string(op.name()), activations, scales };
                definitions.extend(hosts.iter().map(define));
            }
        }
        definitions
    }
}

/// The runtime's "any type" leaves out MXFP4's scales, and a list cannot include it, so `QMoE` lists all of its own.
fn scale_types(api: Api, op: Op) -> Vec<Type> {
    if op != Op::QMoE || api.release < E8M0_RELEASE {
        return vec![ANY_TYPE];
    }
    let bytes = [sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN, ONNX_FLOAT8E8M0, FLOAT8E8M0];
    FLOATS.map(onnx_type).into_iter().chain(bytes).collect()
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
getter! { fn input_count(this) -> usize { this.op.inputs().len() } }
getter! { fn provider(this) -> *const c_char { this.host.name().as_ptr() } }

getter! {
    /// As little as possible is typed: `ops` checks the rest, and says more when it refuses.
    fn input_type(this, index) -> Type {
        match index {
            0 => onnx_type(this.activations),
            _ if this.op.inputs().get(index).is_some_and(|name| is_scales(name)) => this.scales,
            _ => ANY_TYPE,
        }
    }
}

getter! {
    /// On the device the runtime would keep its copy of each weight beside ours.
    fn input_memory(this, index) -> sys::OrtMemType {
        let on_host = this.host == Host::Cuda && this.op.is_weight(index);
        if on_host { sys::OrtMemTypeCPUInput } else { sys::OrtMemTypeDefault }
    }
}

fn is_scales(input: &str) -> bool {
    matches!(input, "fc1_scales" | "fc2_scales" | "fc3_scales")
}

extern "C" fn output_count(_: *const sys::OrtCustomOp) -> usize {
    1
}

extern "C" fn opset(_: *const sys::OrtCustomOp) -> c_int {
    Op::OPSET
}

extern "C" fn characteristic(_: *const sys::OrtCustomOp, index: usize) -> sys::OrtCustomOpInputOutputCharacteristic {
    if index == 0 { sys::INPUT_OUTPUT_REQUIRED } else { sys::INPUT_OUTPUT_OPTIONAL }
}
