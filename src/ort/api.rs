//! The host's function tables, and the two crossings: statuses into errors, errors and panics into statuses.

use std::ffi::{CStr, CString, c_char};
use std::{ptr, slice};

use super::sys;
pub use crate::error::contain;
use crate::error::{Error, Result};

/// The first with kernel registries for plugins. No function that we call is newer.
const OLDEST_VERSION: u32 = 24;

/// The function `name` of `OrtApi`, or with `ep.name` of `OrtEpApi`. Unsafe to call.
macro_rules! function {
    ($api:expr, ep.$name:ident) => {
        (*$api.ep_table).$name.expect(stringify!($name))
    };
    ($api:expr, $name:ident) => {
        (*$api.table).$name.expect(stringify!($name))
    };
}

/// Calls a function that returns a status. Unsafe.
macro_rules! call {
    ($api:expr, $($name:ident).+($($argument:expr),*)) => {
        $api.check($crate::ort::function!($api, $($name).+)($($argument),*))
    };
}

/// Calls a function that returns a status and writes its result through one more argument. Unsafe.
macro_rules! fetch {
    ($api:expr, $($name:ident).+($($argument:expr),*)) => {{
        let mut result = std::mem::zeroed();
        $crate::ort::call!($api, $($name).+($($argument,)* &raw mut result)).map(|()| result)
    }};
}

pub(crate) use {call, fetch, function};

/// The tables are pointers and not references, because an older host's are shorter than our bindings.
#[derive(Clone, Copy)]
pub struct Api {
    pub table: *const sys::OrtApi,
    pub ep_table: *const sys::OrtEpApi,
    /// For the tables that we fill in: newer than neither the host nor our bindings.
    pub version: u32,
    /// The host's release, as `x` in `1.x`.
    pub release: u32,
}

// SAFETY: the tables are constant, and their functions may be called from any thread.
unsafe impl Send for Api {}
// SAFETY: as above.
unsafe impl Sync for Api {}

/// Runs `body` for one of the library's exports, or fails if the host is too old.
///
/// # Safety
/// `base` is the host's, which outlives every use of the [`Api`].
pub unsafe fn entry_point(base: *const sys::OrtApiBase, body: impl FnOnce(Api) -> Result<()>) -> sys::OrtStatusPtr {
    // SAFETY: the caller's promise. Every runtime has both functions, and has `CreateStatus` in version 1.
    unsafe {
        let (get_api, get_version) = ((*base).GetApi.unwrap_unchecked(), (*base).GetVersionString.unwrap_unchecked());
        let found = text(get_version());
        // Asking for a version that the host lacks makes it print a complaint, so its release is read first.
        let release =
            found.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok()).unwrap_or(u32::MAX);
        let version = release.clamp(OLDEST_VERSION, sys::ORT_API_VERSION);
        let table = if release < OLDEST_VERSION { ptr::null() } else { get_api(version) };
        if table.is_null() {
            let api = Api { table: get_api(1), ep_table: ptr::null(), version: 1, release };
            let message = format!("Nibble needs ONNX Runtime 1.{OLDEST_VERSION} or newer, but this is {found}");
            return api.guard(|| Err(Error::Runtime(message)));
        }
        let api = Api { table, ep_table: ptr::null(), version, release };
        api.guard(|| body(Api { ep_table: function!(api, GetEpApi)(), ..api }))
    }
}

impl Api {
    /// # Safety
    /// `status` is null, or a status of this runtime that nothing else will release.
    pub unsafe fn check(self, status: sys::OrtStatusPtr) -> Result<()> {
        if status.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            let status = Owned::new(status, function!(self, ReleaseStatus));
            Err(Error::Runtime(text(function!(self, GetErrorMessage)(status.get()))))
        }
    }

    /// Runs the body of a callback, and turns its error or panic into a status.
    pub fn guard(self, body: impl FnOnce() -> Result<()>) -> sys::OrtStatusPtr {
        let Err(error) = contain(body).flatten() else { return ptr::null_mut() };
        let code = match error {
            Error::Invalid(_) => sys::ORT_INVALID_ARGUMENT,
            Error::Unsupported(_) => sys::ORT_NOT_IMPLEMENTED,
            Error::OutOfMemory(_) | Error::Runtime(_) => sys::ORT_FAIL,
        };
        // SAFETY: the message is copied.
        unsafe { function!(self, CreateStatus)(code, c_string(&error.to_string()).as_ptr()) }
    }

    /// Whether the host was built with the provider `name`.
    pub fn has_provider(self, name: &CStr) -> Result<bool> {
        // SAFETY: the list is read only between its creation and its release.
        unsafe {
            let mut names = ptr::null_mut();
            let count = fetch!(self, GetAvailableProviders(&mut names))?;
            let found = array(names, count as usize).iter().any(|&provider| CStr::from_ptr(provider) == name);
            call!(self, ReleaseAvailableProviders(names, count))?;
            Ok(found)
        }
    }
}

/// An object of the runtime's that we must release.
pub struct Owned<T> {
    pointer: *mut T,
    release: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// # Safety
    /// `release` is the right function for `pointer`, and nothing else will release it.
    pub unsafe fn new(pointer: *mut T, release: unsafe extern "C" fn(*mut T)) -> Self {
        Self { pointer, release }
    }

    pub fn get(&self) -> *mut T {
        self.pointer
    }

    /// Hands the object over to whoever takes the pointer.
    pub fn into_raw(self) -> *mut T {
        std::mem::ManuallyDrop::new(self).pointer
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.release)(self.pointer) }
    }
}

/// # Safety
/// `start` points to `count` elements that outlive `'a`. It may be null if there are none.
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

/// # Safety
/// `string` is null or ends in a NUL.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned() }
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
