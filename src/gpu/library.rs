//! Loads a kernel library and turns its statuses into errors.

use std::error::Error as _;
use std::ffi::{CStr, CString, OsStr, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Kind;
use super::abi::{self, Queue, Status};
use super::functions::{Functions, StreamFunctions};
use crate::error::{Error, Result};

/// Takes a launch structure of the type that goes with its name.
pub type KernelFunction = unsafe extern "C" fn(Queue, *const c_void) -> Status;

pub struct Library {
    symbols: &'static libloading::Library,
    functions: Functions,
    /// Only CUDA's library has them.
    streams: Option<StreamFunctions>,
}

impl Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Library {
    /// Loads the library for good: a GPU runtime cannot be unloaded safely.
    pub fn open(path: &Path, kind: Kind) -> Result<&'static Self> {
        let failed = |error: libloading::Error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Error::Runtime(format!("cannot load the kernel library {}: {cause}", path.display()))
        };
        // SAFETY: the file is part of this product, and its initializers only register kernels.
        let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }.map_err(failed)?));
        // SAFETY: this one function has the same type in every version of the header.
        let version = unsafe { library.get::<unsafe extern "C" fn() -> i32>("nibble_abi_version").map_err(failed)?() };
        if version != abi::ABI_VERSION {
            return Err(Error::Runtime(format!(
                "{} has ABI version {version}, but this plugin needs {}: install both from one build",
                path.display(),
                abi::ABI_VERSION
            )));
        }
        // SAFETY: the library is already loaded, and has this version of the headers.
        let functions = unsafe { Functions::new(path) }.map_err(failed)?;
        // SAFETY: likewise.
        let streams =
            (kind == Kind::Cuda).then(|| unsafe { StreamFunctions::new(path) }).transpose().map_err(failed)?;
        Ok(Box::leak(Box::new(Self { symbols: library, functions, streams })))
    }

    pub fn streams(&self) -> Result<&StreamFunctions> {
        self.streams.as_ref().ok_or_else(|| Error::Runtime("only CUDA's kernel library has this function".into()))
    }

    /// Not so for a library that only poses as a GPU.
    pub fn has_driver(&self) -> bool {
        // SAFETY: the symbol is not used.
        unsafe { self.symbols.get::<*const c_void>("nibble_has_no_driver") }.is_err()
    }

    /// The headers' `nibble_<name>`.
    pub fn kernel_function(&self, name: &str) -> Result<KernelFunction> {
        // SAFETY: a kernel's function has this type, but for what its pointer points to. The library stays loaded.
        let function = unsafe { self.symbols.get(format!("nibble_{name}")) };
        function
            .map(|function| *function)
            .map_err(|_| Error::Runtime(format!("the kernel library lacks nibble_{name}")))
    }

    /// The handle of the GEMM kernel of this name.
    pub fn kernel(&self, name: String) -> Result<i32> {
        let name = CString::new(name).map_err(|error| Error::Runtime(error.to_string()))?;
        let mut kernel = 0;
        // SAFETY: it reads the C string and writes `kernel`.
        self.check(unsafe { (self.find_kernel)(name.as_ptr(), &mut kernel) })?;
        Ok(kernel)
    }

    /// Takes the status of the call that this thread has just made.
    pub fn check(&self, status: Status) -> Result<()> {
        if status == abi::OK { Ok(()) } else { Err(self.error(status)) }
    }

    #[cold]
    fn error(&self, status: Status) -> Error {
        // SAFETY: the library returns a C string that lasts until this thread's next call.
        let text = unsafe { CStr::from_ptr((self.last_error)()) }.to_string_lossy().into_owned();
        if status == abi::OUT_OF_MEMORY { Error::OutOfMemory(text) } else { Error::Runtime(text) }
    }
}

/// The path of `file` in the folder that holds the plugin.
pub fn beside_plugin(file: &str) -> Result<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` only looks the address up, and an all-zero `Dl_info` is valid.
    let name = unsafe {
        libc::dladdr(beside_plugin as *const libc::c_void, info.as_mut_ptr());
        info.assume_init().dli_fname
    };
    if name.is_null() {
        return Err(Error::Runtime(format!("cannot look for {file}: the plugin's own path is unknown")));
    }
    // SAFETY: the loader keeps this C string while the plugin is loaded.
    let plugin = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
    // The plugin may have been loaded through a link in another folder. In Hugging Face's cache, the others are links
    // too, and the real files have other names.
    let real = plugin.canonicalize().unwrap_or_else(|_| plugin.to_owned()).with_file_name(file);
    let linked = plugin.with_file_name(file);
    Ok(if !real.exists() && linked.exists() { linked } else { real })
}
