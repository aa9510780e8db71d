//! Our objects as the runtime holds them: a table of callbacks, with the object's own state behind it.

use super::{Api, contain, sys};
use crate::error::Result;

/// An object that the runtime calls through a table.
pub trait Exported: Sized {
    type Table;

    fn api(&self) -> Api;
    fn table(&self) -> Self::Table;
}

#[repr(C)]
struct Object<T: Exported> {
    table: T::Table,
    state: T,
}

/// Gives `state` to the runtime, until it calls [`release`].
pub fn export<T: Exported>(state: T) -> *mut T::Table {
    Box::into_raw(Box::new(Object { table: state.table(), state })).cast()
}

/// # Safety
/// `table` came from [`export`] for a `T`, and is not released during `'a`.
pub unsafe fn state<'a, T: Exported>(table: *const T::Table) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &(*table.cast::<Object<T>>()).state }
}

/// # Safety
/// As [`state`], and no other callback of the object runs during `'a`.
pub unsafe fn state_mut<'a, T: Exported>(table: *mut T::Table) -> &'a mut T {
    // SAFETY: the caller's promise.
    unsafe { &mut (*table.cast::<Object<T>>()).state }
}

/// The body of a callback that returns a status.
///
/// # Safety
/// As [`state`].
pub unsafe fn method<T: Exported>(table: *const T::Table, body: impl FnOnce(&T) -> Result<()>) -> sys::OrtStatusPtr {
    // SAFETY: the caller's promise.
    let this = unsafe { state::<T>(table) };
    this.api().guard(|| body(this))
}

/// # Safety
/// `table` is null, or came from [`export`] for a `T` and is not used again.
pub unsafe extern "C" fn release<T: Exported>(table: *mut T::Table) {
    if !table.is_null() {
        // The runtime takes no error here.
        // SAFETY: the caller's promise.
        let _ = contain(|| drop(unsafe { Box::from_raw(table.cast::<Object<T>>()) }));
    }
}
