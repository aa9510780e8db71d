//! Tells the runtime of our own operators, so that it loads a graph that has them. They run in regions.

use std::ffi::{CString, c_char, c_void};

use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::{Element, Op, Output};
use crate::ort::{Api, Domain, Exported, Inference, c_string, call, export, method, onnx_type, state, sys};

type This = *const sys::OrtCustomOp;
type Type = sys::ONNXTensorElementDataType;

const ANY_TYPE: Type = sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;

pub(super) fn own_domain(api: Api) -> Result<*mut sys::OrtCustomOpDomain> {
    static DOMAIN: Domain = Domain::named(Op::OWN_DOMAIN);
    DOMAIN.of(api, |domain| {
        Op::own().flat_map(|op| Definition::all(api, op)).try_for_each(|definition| {
            // SAFETY: the domain is live, and the definition is never released.
            unsafe { call!(api, CustomOpDomain_Add(domain, export(definition))) }
        })
    })
}

/// As little as possible is typed or required: `ops` checks the rest, and says more when it refuses.
struct Definition {
    api: Api,
    op: Op,
    name: CString,
    /// The place and the type of the input that [`Output::Shaped`] follows. Inference cannot give a type without a
    /// rank, so each type has a definition.
    lead: Option<(usize, Float)>,
}

impl Definition {
    fn all(api: Api, op: Op) -> Vec<Self> {
        let define = |lead| Self { api, op, name: c_string(op.name()), lead };
        match op.outputs().iter().find(|output| matches!(output, Output::Shaped(..))) {
            Some(&Output::Shaped(place, _)) => {
                [Float::F32, Float::F16, Float::Bf16].map(|float| define(Some((place, float)))).into()
            }
            _ => vec![define(None)],
        }
    }

    fn input_type(&self, place: usize) -> Type {
        self.lead.filter(|lead| lead.0 == place).map_or(ANY_TYPE, |(_, float)| onnx_type(float))
    }

    fn infer(&self, inference: &Inference) -> Result<()> {
        let node = inference.node(self.op)?;
        for (place, output) in self.op.outputs().iter().enumerate() {
            let (like, shape, own_axes) = match *output {
                Output::Of(_) => continue,
                Output::Like(like) => (like, node.shape_of(like).cloned(), 0),
                Output::Shaped(like, shape) => (like, node.shape_of(like).and_then(|_| shape(&node)), 1),
            };
            if let Some(shape) = shape {
                // Only this failure tells that the node lacks the output.
                let _ = inference.set_output(place, &shape, like, shape.0.len().saturating_sub(own_axes));
            }
        }
        Ok(())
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
            GetInputTypeCount: Some(input_count),
            GetInputType: Some(input_type),
            GetInputCharacteristic: Some(optional),
            GetInputMemoryType: Some(default_memory),
            GetOutputTypeCount: Some(output_count),
            GetOutputType: Some(output_type),
            GetOutputCharacteristic: Some(optional),
            InferOutputShapeFn: Some(infer),
            CreateKernelV2: Some(refuse),
            ..Default::default()
        }
    }
}

unsafe extern "C" fn name(this: This) -> *const c_char {
    // SAFETY: the table's contract.
    unsafe { state::<Definition>(this) }.name.as_ptr()
}

/// The runtime's CPU provider, which gets the node only if none of ours has taken it.
extern "C" fn provider(_: This) -> *const c_char {
    std::ptr::null()
}

unsafe extern "C" fn input_count(this: This) -> usize {
    // SAFETY: the table's contract.
    unsafe { state::<Definition>(this) }.op.inputs().len()
}

unsafe extern "C" fn output_count(this: This) -> usize {
    // SAFETY: the table's contract.
    unsafe { state::<Definition>(this) }.op.outputs().len()
}

unsafe extern "C" fn input_type(this: This, place: usize) -> Type {
    // SAFETY: the table's contract.
    unsafe { state::<Definition>(this) }.input_type(place)
}

unsafe extern "C" fn output_type(this: This, place: usize) -> Type {
    // SAFETY: the table's contract.
    let definition = unsafe { state::<Definition>(this) };
    match definition.op.outputs().get(place) {
        Some(Output::Of(Element::U8)) => sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        Some(Output::Of(Element::I32)) => sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
        Some(&(Output::Like(like) | Output::Shaped(like, _))) => definition.input_type(like),
        _ => ANY_TYPE,
    }
}

extern "C" fn optional(_: This, _: usize) -> sys::OrtCustomOpInputOutputCharacteristic {
    sys::INPUT_OUTPUT_OPTIONAL
}

extern "C" fn default_memory(_: This, _: usize) -> sys::OrtMemType {
    sys::OrtMemTypeDefault
}

unsafe extern "C" fn infer(this: This, context: *mut sys::OrtShapeInferContext) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { method(this, |definition: &Definition| definition.infer(&Inference::new(definition.api, context)?)) }
}

unsafe extern "C" fn refuse(
    this: This,
    _: *const sys::OrtApi,
    _: *const sys::OrtKernelInfo,
    _: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    let cause = "runs only where Nibble's CPU or CUDA provider takes whole decoders";
    // SAFETY: the table's contract.
    unsafe {
        method(this, |Definition { op, .. }: &Definition| Err(Error::Unsupported(format!("{} {cause}", op.name()))))
    }
}
