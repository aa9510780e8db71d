//! `MemcpyFromHost` and `MemcpyToHost`. Without them the runtime hands a device's node a host pointer, in silence.

use super::kernel;
use super::transfer::copy;
use crate::error::Error;
use crate::gpu::Device;
use crate::ort::{Api, Exported, KernelContext, method, sys};
use crate::program::Call;

pub(super) struct Memcpy {
    pub api: Api,
    pub device: &'static Device,
}

impl Exported for Memcpy {
    type Table = sys::OrtKernelImpl;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        kernel::table(self, compute)
    }
}

unsafe extern "C" fn compute(this: *mut sys::OrtKernelImpl, context: *mut sys::OrtKernelContext) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |&Memcpy { api, device }: &Memcpy| {
            let call = KernelContext::new(api, context, device.stream()?)?;
            let from = call.activation(0)?.ok_or_else(|| Error::Invalid("a copy has no input".into()))?;
            copy(device, Some(call.stream()?), &from, &call.output(0, &from.dims)?)
        })
    }
}
