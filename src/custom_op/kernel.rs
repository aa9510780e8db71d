//! The kernel of one overridden node.

use std::ffi::c_void;
use std::sync::{Arc, Once};

use super::NEWEST_KNOWN_RELEASE;
use super::definition::{Definition, Host};
use crate::backend::{Backend, Stream};
use crate::cpu::Cpu;
use crate::devices;
use crate::error::{Error, Result};
use crate::gpu::{self, Gpu, Kind, Relayed};
use crate::ops::{SESSION_PREFIX, layer};
use crate::ort::{Api, KernelContext, KernelInfo, contain, method, sys};
use crate::program::Single;

struct Kernel {
    api: Api,
    program: Single,
}

impl Kernel {
    fn new(definition: &Definition, info: &KernelInfo) -> Result<Self> {
        let api = definition.api;
        warn_of_newer_release(api, info)?;
        // SAFETY: a custom op has no way to take a weight from the runtime.
        let node = unsafe { info.node(definition.op) }?;
        let options = devices::parse_options(&info.config_entries()?, &[SESSION_PREFIX])?;
        let backend = backend(definition.host, options.intel_gpu).map_err(|error| error.within(&node))?;
        let is_on_gpu = matches!(definition.host, Host::Cuda) || options.intel_gpu.is_some();
        if is_on_gpu && (options.placing.gpu_memory.is_some() || options.placing.forces_host()) {
            let cause = "need Nibble's CUDA provider: a custom op sees one node, and not the rest of the GPU's memory";
            return Err(Error::Invalid(format!("Nibble options gpu_memory and host_experts {cause}")));
        }
        let logger = info.logger()?;
        if !backend.limits().exact_f32 && layer::needs_exact_f32(&node, &options) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| logger.warning(&format!("Nibble's custom ops: {}", devices::ON_CPU)));
        }
        let mut program = Single::new(&node, options, backend)?;
        program.prepare(&node, |line| logger.verbose(line))?;
        Ok(Self { api, program })
    }
}

fn backend(host: Host, intel_gpu: Option<usize>) -> Result<Arc<dyn Backend>> {
    match (host, intel_gpu) {
        (Host::Cpu, None) => Ok(Arc::new(Cpu)),
        // The CUDA provider has selected its device on the thread that loads the session.
        (Host::Cuda, None) => Ok(Arc::new(Gpu::new(gpu::current_device(Kind::Cuda)?))),
        (Host::Cpu, Some(index)) => {
            let devices = gpu::devices(Kind::Xpu)?;
            let missing = || Error::Invalid(format!("there is no xpu:{index}; Intel GPUs found: {}", devices.len()));
            Ok(Arc::new(Relayed(Gpu::new(devices.get(index).ok_or_else(missing)?))))
        }
        (Host::Cuda, Some(_)) => {
            Err(Error::Invalid("Nibble option device names an Intel GPU, but the CUDA provider has the node".into()))
        }
    }
}

fn warn_of_newer_release(api: Api, info: &KernelInfo) -> Result<()> {
    static WARNING: Once = Once::new();
    if api.release > NEWEST_KNOWN_RELEASE {
        let logger = info.logger()?;
        WARNING.call_once(|| {
            logger.warning(&format!(
                "Nibble's custom ops cannot see attributes that were added after ONNX Runtime \
                 1.{NEWEST_KNOWN_RELEASE}; for a model that may have some, use Nibble's providers"
            ));
        });
    }
    Ok(())
}

pub(super) unsafe extern "C" fn create(
    this: *const sys::OrtCustomOp,
    _api: *const sys::OrtApi,
    info: *const sys::OrtKernelInfo,
    out: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |definition: &Definition| {
            let kernel = Kernel::new(definition, &KernelInfo::new(definition.api, info))?;
            *out = Box::into_raw(Box::new(kernel)).cast();
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn compute(kernel: *mut c_void, context: *mut sys::OrtKernelContext) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract. A CUDA provider that names no stream works on the default one.
    unsafe {
        let Kernel { api, program } = &*kernel.cast::<Kernel>();
        api.guard(|| KernelContext::new(*api, context, Stream(0))?.lend(|call, context| program.run(call, context)))
    }
}

pub(super) unsafe extern "C" fn destroy(kernel: *mut c_void) {
    if !kernel.is_null() {
        // The runtime takes no error here.
        // SAFETY: the table's contract.
        let _ = contain(|| drop(unsafe { Box::from_raw(kernel.cast::<Kernel>()) }));
    }
}
