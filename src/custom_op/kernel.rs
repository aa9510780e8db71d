//! The kernel of one overridden node.

use std::ffi::c_void;
use std::sync::{Arc, Once};

use super::NEWEST_KNOWN_RELEASE;
use super::definition::{Definition, Host};
use crate::error::{Error, Result};
use crate::gpu::{self, Kind, PoolGuard, Stream};
use crate::ops::{self, Operator, Options, SESSION_PREFIX, Target};
use crate::ort::{Api, KernelContext, KernelInfo, contain, method, sys};

struct Kernel {
    api: Api,
    operator: Operator,
    /// Where the tensors pass through our own pool.
    _pool_guard: Option<Arc<PoolGuard>>,
}

impl Kernel {
    fn new(definition: &Definition, info: &KernelInfo) -> Result<Self> {
        let api = definition.api;
        warn_of_newer_release(api, info)?;
        // SAFETY: a custom op has no way to take a weight from the runtime.
        let node = unsafe { info.node(definition.op) }?;
        let options = Options::parse(&info.config_entries()?, &[SESSION_PREFIX])?;
        let device = device(definition.host, options.intel_gpu).map_err(|error| error.within(&node))?;
        let _pool_guard = device.filter(|_| options.intel_gpu.is_some()).map(PoolGuard::of);
        let logger = info.logger()?;
        if device.is_some() && ops::needs_cpu(&node, &options) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| logger.warning(&format!("Nibble's custom ops: {}", ops::ON_CPU)));
        }
        let mut operator = Operator::new(&node, options, device.map_or(Target::Cpu, Target::Gpu))?;
        operator.prepare(&node, |line| logger.verbose(line))?;
        Ok(Self { api, operator, _pool_guard })
    }
}

/// `None` for the CPU.
fn device(host: Host, intel_gpu: Option<usize>) -> Result<Option<&'static gpu::Device>> {
    match (host, intel_gpu) {
        (Host::Cpu, None) => Ok(None),
        // The CUDA provider has selected its device on the thread that loads the session.
        (Host::Cuda, None) => gpu::current_device(Kind::Cuda).map(Some),
        (Host::Cpu, Some(index)) => {
            let devices = gpu::devices(Kind::Xpu)?;
            let missing = || Error::Invalid(format!("there is no xpu:{index}; Intel GPUs found: {}", devices.len()));
            devices.get(index).ok_or_else(missing).map(Some)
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
        let Kernel { api, operator, .. } = &*kernel.cast::<Kernel>();
        api.guard(|| operator.run(&KernelContext::new(*api, context, Stream(0))?))
    }
}

pub(super) unsafe extern "C" fn destroy(kernel: *mut c_void) {
    if !kernel.is_null() {
        // The runtime takes no error here.
        // SAFETY: the table's contract.
        let _ = contain(|| drop(unsafe { Box::from_raw(kernel.cast::<Kernel>()) }));
    }
}
