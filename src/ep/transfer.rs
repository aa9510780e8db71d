//! Copies of tensors to, from and between devices.

use super::factory::Family;
use crate::backend::{self, Pointer, Stream};
use crate::error::{Error, Result};
use crate::gpu::Device;
use crate::ops::Tensor;
use crate::ort::{self, Api, Exported, array, function, method, sys};

pub(super) struct Transfer {
    pub api: Api,
    pub family: &'static Family,
    pub devices: Vec<&'static Device>,
}

/// The one of `devices` whose own memory `memory` is.
///
/// # Safety
/// `memory` is live.
pub(super) unsafe fn find_device(
    api: Api,
    family: &Family,
    devices: &[&'static Device],
    memory: *const sys::OrtMemoryDevice,
) -> Option<&'static Device> {
    // SAFETY: the caller's promise.
    unsafe {
        let ours = !is_host(api, memory)
            && function!(api, ep.MemoryDevice_GetDeviceType)(memory) == sys::OrtMemoryInfoDeviceType_GPU
            && function!(api, ep.MemoryDevice_GetVendorId)(memory) == family.vendor_id;
        let index = function!(api, ep.MemoryDevice_GetDeviceId)(memory) as usize;
        devices.iter().copied().find(|device| ours && device.index() == index)
    }
}

unsafe fn is_host(api: Api, memory: *const sys::OrtMemoryDevice) -> bool {
    // SAFETY: the caller's `memory` is live.
    unsafe {
        function!(api, ep.MemoryDevice_GetDeviceType)(memory) == sys::OrtMemoryInfoDeviceType_CPU
            || function!(api, ep.MemoryDevice_GetMemoryType)(memory) == sys::OrtDeviceMemoryType_HOST_ACCESSIBLE
    }
}

/// Copies on `stream`, or with none on the device's own.
///
/// Only a copy within the device that the runtime ordered on a stream may still be running on return: the runtime
/// reads, reuses and frees host memory without waiting for one.
///
/// # Safety
/// Both tensors are live, and `stream` is one of `device`'s.
pub(super) unsafe fn copy(device: &Device, stream: Option<Stream>, from: &Tensor, to: &Tensor) -> Result<()> {
    if from.bytes != to.bytes {
        return Err(Error::Invalid(format!("cannot copy a tensor of {} bytes into one of {}", from.bytes, to.bytes)));
    }
    if from.bytes == 0 || from.address == to.address {
        return Ok(());
    }
    let must_wait = stream.is_none() || from.on_host || to.on_host;
    let stream = stream.map_or_else(|| device.stream(), Ok)?;
    let (to, from, bytes) = (to.address, from.address, from.bytes);
    // SAFETY: the caller's promise, and the wait.
    unsafe {
        if must_wait {
            device.copy_and_wait(stream, &[backend::Transfer { to, from, bytes }])
        } else {
            device.copy(stream, to, from, bytes)
        }
    }
}

/// A kernel library copies only between one device and the host.
///
/// # Safety
/// Both tensors are live, and on the devices given.
unsafe fn copy_through_host(source: &Device, from: &Tensor, target: &Device, to: &Tensor) -> Result<()> {
    let mut buffer = Vec::<u8>::new();
    buffer
        .try_reserve_exact(from.bytes)
        .map_err(|_| Error::OutOfMemory(format!("out of memory for a copy of {} bytes between GPUs", from.bytes)))?;
    let address = Pointer(buffer.as_mut_ptr().expose_provenance());
    let staged = Tensor { address, on_host: true, ..from.clone() };
    // SAFETY: the caller's promise; each copy has finished with the buffer when it returns.
    unsafe {
        copy(source, None, from, &staged)?;
        copy(target, None, &staged, to)
    }
}

impl Transfer {
    unsafe fn device(&self, memory: *const sys::OrtMemoryDevice) -> Option<&'static Device> {
        // SAFETY: the caller's `memory` is live.
        unsafe { find_device(self.api, self.family, &self.devices, memory) }
    }

    unsafe fn copy(
        &self,
        from: *const sys::OrtValue,
        to: *const sys::OrtValue,
        stream: *mut sys::OrtSyncStream,
    ) -> Result<()> {
        let api = self.api;
        // SAFETY: the caller's values and stream are live.
        unsafe {
            let [source, target] = [from, to].map(|value| self.device(function!(api, ep.Value_GetMemoryDevice)(value)));
            let stream =
                (!stream.is_null()).then(|| Stream(function!(api, SyncStream_GetHandle)(stream).expose_provenance()));
            let (from, to) = (ort::tensor(api, from)?, ort::tensor(api, to)?);
            match (source, target) {
                (Some(source), Some(target)) if source.index() != target.index() => {
                    // The runtime's stream may be another provider's, on either device.
                    stream.map(|stream| source.synchronize(stream)).transpose()?;
                    copy_through_host(source, &from, target, &to)
                }
                (Some(device), _) | (_, Some(device)) => copy(device, stream, &from, &to),
                (None, None) => Err(Error::Runtime("neither tensor of a copy is on a device of Nibble's".into())),
            }
        }
    }
}

impl Exported for Transfer {
    type Table = sys::OrtDataTransferImpl;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtDataTransferImpl {
            ort_version_supported: self.api.version,
            Release: Some(ort::release::<Self>),
            CanCopy: Some(can_copy),
            CopyTensors: Some(copy_tensors),
        }
    }
}

unsafe extern "C" fn can_copy(
    this: *const sys::OrtDataTransferImpl,
    from: *const sys::OrtMemoryDevice,
    to: *const sys::OrtMemoryDevice,
) -> bool {
    // SAFETY: the table's contract.
    unsafe {
        let transfer = ort::state::<Transfer>(this);
        let ours = |memory| transfer.device(memory).is_some();
        [from, to].into_iter().any(ours) && [from, to].into_iter().all(|end| ours(end) || is_host(transfer.api, end))
    }
}

unsafe extern "C" fn copy_tensors(
    this: *mut sys::OrtDataTransferImpl,
    from: *mut *const sys::OrtValue,
    to: *mut *mut sys::OrtValue,
    streams: *mut *mut sys::OrtSyncStream,
    count: usize,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |transfer: &Transfer| {
            for (index, (&from, &to)) in array(from, count).iter().zip(array(to, count)).enumerate() {
                transfer.copy(from, to, if streams.is_null() { std::ptr::null_mut() } else { *streams.add(index) })?;
            }
            Ok(())
        })
    }
}
