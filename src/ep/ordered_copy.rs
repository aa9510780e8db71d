//! A copy that is ordered with a CUDA provider's runs, for callers that do not wait for those.
//!
//! `onnxruntime-gpu`'s Python layer copies with its own CUDA calls, which do not wait for our stream. So the engine calls
//! this function, whose address is in each device's metadata.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use crate::backend::{Pointer, Transfer};
use crate::error::{Error, Result};
use crate::gpu::{self, Kind};
use crate::ort::{c_string, contain};

/// Returns once the bytes have arrived: null, or an error's message, which lasts until this thread's next call.
///
/// # Safety
/// Both ranges are valid, each on the host or on CUDA device `index`.
pub unsafe extern "C" fn ordered_copy(
    index: usize,
    to: Pointer,
    from: Pointer,
    bytes: usize,
    to_host: bool,
) -> *const c_char {
    thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());
    let copy = || -> Result<()> {
        let device = gpu::devices(Kind::Cuda)?.iter().find(|device| device.index() == index);
        let device = device.ok_or_else(|| Error::Invalid(format!("there is no CUDA device {index}")))?;
        let stream = if to_host { device.stream_for_reading(from) } else { device.stream() }?;
        // SAFETY: the caller's promise, and the stream is the device's.
        unsafe { device.copy_and_wait(stream, &[Transfer { to, from, bytes }]) }
    };
    match contain(copy).flatten() {
        Ok(()) => std::ptr::null(),
        Err(error) => MESSAGE.with_borrow_mut(|message| {
            *message = c_string(&error.to_string());
            message.as_ptr()
        }),
    }
}
