//! Slices of the tensors that a launch gives by their addresses.
#![allow(unsafe_code)]

use std::{ptr, slice};

use crate::backend::Pointer;

/// # Safety
/// `count` bytes at `address` are the host's, and stay there unchanged for `'a`.
#[inline(always)]
pub unsafe fn bytes<'a>(address: Pointer, count: usize) -> &'a [u8] {
    // SAFETY: the caller's promise. An empty tensor may have no address.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address.0), count) } }
}

/// # Safety
/// As [`bytes`], and nothing else reads them for `'a`.
#[inline(always)]
pub unsafe fn bytes_mut<'a>(address: Pointer, count: usize) -> &'a mut [u8] {
    if count == 0 {
        return &mut [];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address.0), count) }
}
