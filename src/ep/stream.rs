//! The runtime's view of a device's one compute stream.

use std::ffi::c_void;

use crate::backend::Stream;
use crate::error::Result;
use crate::gpu::Device;
use crate::ort::{self, Api, Exported, export, function, method, sys};

#[derive(Clone, Copy)]
pub(super) struct SyncStream {
    api: Api,
    device: &'static Device,
    pub stream: Stream,
}

impl SyncStream {
    pub fn new(api: Api, device: &'static Device) -> Result<Self> {
        Ok(Self { api, device, stream: device.stream()? })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the device's own stream is never destroyed.
        unsafe { self.device.synchronize(self.stream) }
    }
}

impl Exported for SyncStream {
    type Table = sys::OrtSyncStreamImpl;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtSyncStreamImpl {
            ort_version_supported: self.api.version,
            Release: Some(ort::release::<Self>),
            GetHandle: Some(handle),
            CreateNotification: Some(create_notification),
            Flush: Some(flush),
            OnSessionRunEnd: Some(nothing_to_do),
        }
    }
}

unsafe extern "C" fn handle(this: *mut sys::OrtSyncStreamImpl) -> *mut c_void {
    // SAFETY: the table's contract.
    unsafe { ort::state::<SyncStream>(this) }.stream.0 as *mut c_void
}

unsafe extern "C" fn create_notification(
    this: *mut sys::OrtSyncStreamImpl,
    out: *mut *mut sys::OrtSyncNotificationImpl,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |&stream: &SyncStream| {
            *out = export(Notification(stream));
            Ok(())
        })
    }
}

/// Ends each run, so that its results are complete when it returns.
unsafe extern "C" fn flush(this: *mut sys::OrtSyncStreamImpl) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { method(this, SyncStream::synchronize) }
}

extern "C" fn nothing_to_do<T>(_: *mut T) -> sys::OrtStatusPtr {
    std::ptr::null_mut()
}

/// A point in the stream. A wait for it waits for the whole stream, so it records nothing.
struct Notification(SyncStream);

impl Exported for Notification {
    type Table = sys::OrtSyncNotificationImpl;

    fn api(&self) -> Api {
        self.0.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtSyncNotificationImpl {
            ort_version_supported: self.0.api.version,
            Release: Some(ort::release::<Self>),
            Activate: Some(nothing_to_do),
            WaitOnDevice: Some(wait_on_device),
            WaitOnHost: Some(wait_on_host),
        }
    }
}

unsafe extern "C" fn wait_on_device(
    this: *mut sys::OrtSyncNotificationImpl,
    consumer: *mut sys::OrtSyncStream,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |Notification(producer): &Notification| {
            let in_order = !consumer.is_null()
                && function!(producer.api, SyncStream_GetHandle)(consumer).addr() == producer.stream.0;
            if in_order { Ok(()) } else { producer.synchronize() }
        })
    }
}

unsafe extern "C" fn wait_on_host(this: *mut sys::OrtSyncNotificationImpl) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { method(this, |Notification(producer): &Notification| producer.synchronize()) }
}
