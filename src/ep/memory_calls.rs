//! The engine's calls for a CUDA device's memory, which are ordered with the provider's runs.
//!
//! `onnxruntime-gpu`'s Python layer copies with its own CUDA calls, which do not wait for our stream, and no flavour can
//! copy without waiting. So the engine calls these functions, whose table's address is in each device's metadata.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::{ptr, slice};

use crate::backend::{Buffer, Pointer, Transfer, abi};
use crate::error::{Error, Result};
use crate::gpu::{self, Allocation, Device, Gpu, Kind, Pooled};
use crate::ort::{c_string, contain};

/// From this size on, a buffer is not rounded up, and is not cached when it is released. A cache that has been outgrown
/// is never asked for again.
const EXACT_BYTES: usize = 1 << 20;

/// Takes a device's index, a target, a source and a size. Both ranges are valid.
type Copy = unsafe extern "C" fn(usize, Pointer, Pointer, usize) -> abi::Status;
/// A buffer counts as a user of the pool, which is emptied once the last has gone, even if that is no session.
type Handle = *mut (Box<dyn Buffer>, Gpu);

#[repr(C)]
struct Table {
    last_error: extern "C" fn() -> *const c_char,
    allocate: extern "C" fn(usize, usize, &mut Handle, &mut Pointer) -> abi::Status,
    release: unsafe extern "C" fn(Handle),
    free_bytes: extern "C" fn(usize, &mut usize) -> abi::Status,
    send: Copy,
    copy: Copy,
    read: Copy,
    placement: extern "C" fn() -> *const c_char,
    host_free_bytes: extern "C" fn(&mut usize) -> abi::Status,
}

pub fn address() -> usize {
    static TABLE: Table =
        Table { last_error, allocate, release, free_bytes, send, copy, read, placement, host_free_bytes };
    ptr::from_ref(&TABLE).expose_provenance()
}

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// It lasts until this thread's next failure.
extern "C" fn last_error() -> *const c_char {
    MESSAGE.with_borrow(|message| message.as_ptr())
}

fn on_device(index: usize, work: impl FnOnce(&'static Device) -> Result<()>) -> abi::Status {
    let outcome = contain(|| {
        let device = gpu::devices(Kind::Cuda)?.iter().find(|device| device.index() == index);
        work(device.ok_or_else(|| Error::Invalid(format!("there is no CUDA device {index}")))?)
    });
    status(outcome.flatten())
}

fn status(outcome: Result<()>) -> abi::Status {
    let Err(error) = outcome else { return abi::OK };
    MESSAGE.set(c_string(&error.to_string()));
    if matches!(error, Error::OutOfMemory(_)) { abi::OUT_OF_MEMORY } else { abi::FAILED }
}

extern "C" fn allocate(index: usize, bytes: usize, handle: &mut Handle, address: &mut Pointer) -> abi::Status {
    on_device(index, |device| {
        let buffer: Box<dyn Buffer> = match bytes {
            ..EXACT_BYTES => Box::new(Pooled::new(device, bytes)?),
            _ => Box::new(Allocation::new(device, bytes)?),
        };
        (*address, *handle) = (buffer.pointer(), Box::into_raw(Box::new((buffer, Gpu::new(device)))));
        Ok(())
    })
}

/// Work that is already queued may go on using the memory.
unsafe extern "C" fn release(handle: Handle) {
    // SAFETY: it comes from `allocate`, and is released once.
    let _ = contain(|| drop(unsafe { Box::from_raw(handle) }));
}

extern "C" fn free_bytes(index: usize, bytes: &mut usize) -> abi::Status {
    on_device(index, |device| device.free_bytes().map(|free| *bytes = free))
}

/// The latest placement of this thread as JSON, or nothing. It lasts until this thread asks again.
extern "C" fn placement() -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    TEXT.set(c_string(&contain(gpu::placement::latest).ok().flatten().unwrap_or_default()));
    TEXT.with_borrow(|text| text.as_ptr())
}

extern "C" fn host_free_bytes(bytes: &mut usize) -> abi::Status {
    status(contain(gpu::placement::host_free_bytes).map(|free| *bytes = free))
}

/// Queues a copy from the host, whose bytes may change as soon as this returns.
unsafe extern "C" fn send(index: usize, to: Pointer, from: Pointer, bytes: usize) -> abi::Status {
    // SAFETY: the promise of `Copy`.
    on_device(index, |device| unsafe {
        device.send(to, slice::from_raw_parts(ptr::with_exposed_provenance(from.0), bytes))
    })
}

/// Queues a copy within the device.
unsafe extern "C" fn copy(index: usize, to: Pointer, from: Pointer, bytes: usize) -> abi::Status {
    // SAFETY: the promise of `Copy`, and the stream is the device's.
    on_device(index, |device| unsafe { device.copy(device.stream()?, to, from, bytes) })
}

/// Copies to the host, and returns once the bytes have arrived.
unsafe extern "C" fn read(index: usize, to: Pointer, from: Pointer, bytes: usize) -> abi::Status {
    // SAFETY: the promise of `Copy`, and the stream is the device's.
    on_device(index, |device| unsafe {
        device.copy_and_wait(device.stream_for_reading(from)?, &[Transfer { to, from, bytes }])?;
        gpu::offload::host_outcome()
    })
}
