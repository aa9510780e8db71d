//! The tensors that a launch gives by their addresses.
#![allow(unsafe_code)]

use std::{ptr, slice};

use super::convert::{narrow, widen};
use super::isa::Lanes;
use crate::backend::Pointer;
use crate::float::Float;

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

/// Fills `out` from the element `first` on.
///
/// # Safety
/// As [`bytes`].
#[inline(always)]
pub unsafe fn load<V: Lanes>(v: V, float: Float, array: Pointer, first: usize, out: &mut [f32]) {
    // SAFETY: the caller's promise.
    widen(v, float, unsafe { bytes(array.at(first * float.bytes()), out.len() * float.bytes()) }, out);
}

/// The reverse, unless the array is null.
///
/// # Safety
/// As [`bytes_mut`].
#[inline(always)]
pub unsafe fn store<V: Lanes>(v: V, float: Float, values: &[f32], array: Pointer, first: usize) {
    if array != Pointer::NULL {
        // SAFETY: the caller's promise.
        narrow(v, float, values, unsafe { bytes_mut(array.at(first * float.bytes()), values.len() * float.bytes()) });
    }
}
