//! What the runtime is told about each custom op.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};

use super::{kernel, shape};
use crate::float::Float;
use crate::ops::Op;
use crate::ort::{self, Api, Exported, FLOAT8E8M0, c_string, onnx_type, sys};

const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::Bf16];
/// The opset that the runtime gives a custom domain in a model that does not import it.
const UNIMPORTED_OPSET: c_int = 1000;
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
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Runs nodes with these activations and scales, and its schema replaces the runtime's.
    Replacing(Float, Type),
    /// Has the schema, but only from the opset of a model that does not import the domain. The runtime's optimizers
    /// can add a `MatMulNBits` to such a model.
    Unimported(Float),
    /// Runs the nodes that keep the runtime's schema.
    Imported,
}

thread_local! {
    /// Whether the runtime is describing the kernel of a [`Role::Imported`], rather than its schema.
    static DESCRIBING_KERNEL: Cell<bool> = const { Cell::new(false) };
}

impl Definition {
    /// The usual way to override an operator. The runtime then accepts any attribute, and cannot list them for us.
    pub fn replacing_schema(api: Api, op: Op, hosts: &[Host]) -> Vec<Self> {
        let roles =
            scale_types(api, op).into_iter().flat_map(|scales| FLOATS.map(|float| Role::Replacing(float, scales)));
        roles.flat_map(|role| hosts.iter().map(move |&host| Self::new(api, op, host, role))).collect()
    }

    /// Leaves the runtime's own schema in force, so that it refuses the attributes that it does not know.
    ///
    /// The first definition of a name gives the schema its opset, so ours starts past that of real models. A kernel
    /// matches the runtime's schema only if it declares no inputs, yet all definitions of a name must declare the
    /// same: the last one therefore hides its own from when the runtime has described the kernel before it until it
    /// has described this one. That rests on the order of the runtime's calls, so it is only for releases that we
    /// know; and with no inputs to mark as the host's, it is only for the CPU.
    pub fn keeping_schema(api: Api, op: Op) -> Vec<Self> {
        let unimported = FLOATS.map(|float| Self::new(api, op, Host::Cpu, Role::Unimported(float)));
        unimported.into_iter().chain([Self::new(api, op, Host::Cpu, Role::Imported)]).collect()
    }

    fn new(api: Api, op: Op, host: Host, role: Role) -> Self {
        Self { api, op, host, name: c_string(op.name()), role }
    }

    fn declares(&self, count: usize) -> usize {
        if self.role == Role::Imported && DESCRIBING_KERNEL.get() { 0 } else { count }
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
getter! { fn input_count(this) -> usize { this.declares(this.op.inputs().len()) } }
getter! { fn output_count(this) -> usize { this.declares(1) } }

getter! {
    fn opset(this) -> c_int {
        if matches!(this.role, Role::Unimported(_)) { UNIMPORTED_OPSET } else { 1 }
    }
}

getter! {
    /// The last thing that the runtime asks when it describes a kernel.
    fn provider(this) -> *const c_char {
        DESCRIBING_KERNEL.set(matches!(this.role, Role::Unimported(_)));
        this.host.name().as_ptr()
    }
}

getter! {
    /// As little as possible is typed: `ops` checks the rest, and says more when it refuses.
    fn input_type(this, index) -> Type {
        match (this.role, index) {
            (Role::Replacing(float, _) | Role::Unimported(float), 0) => onnx_type(float),
            (Role::Imported, 0) => onnx_type(Float::F32),
            (Role::Replacing(_, scales), _) if this.op.inputs().get(index).is_some_and(|name| is_scales(name)) => scales,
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

extern "C" fn characteristic(_: *const sys::OrtCustomOp, index: usize) -> sys::OrtCustomOpInputOutputCharacteristic {
    if index == 0 { sys::INPUT_OUTPUT_REQUIRED } else { sys::INPUT_OUTPUT_OPTIONAL }
}
