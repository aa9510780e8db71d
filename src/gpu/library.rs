//! Loads a kernel library and turns its statuses into errors.

use std::error::Error as _;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::abi::{self, Queue, Status};
use super::{Pointer, Stream, decoder};
use crate::error::{Error, Result};

/// A table of a header's functions, without their `nibble_` prefix.
macro_rules! functions {
    ($table:ident: $($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            /// # Safety
            /// `library` implements this version of the header, and stays loaded.
            unsafe fn bind(library: &libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the types below are the header's.
                unsafe { Ok(Self { $($name: *library.get(concat!("nibble_", stringify!($name)))?,)* }) }
            }
        }
    };
}

functions! {
    Functions:
    last_error() -> *const c_char;
    device_count(&mut i32) -> Status;
    device_info(i32, &mut abi::DeviceInfo) -> Status;
    current_device(&mut i32) -> Status;
    allocate(i32, usize, &mut Pointer) -> Status;
    free(i32, Pointer) -> Status;
    stream_create(i32, &mut Stream) -> Status;
    stream_synchronize(Queue) -> Status;
    copy(Queue, Pointer, Pointer, usize) -> Status;
    find_kernel(*const c_char, &mut i32) -> Status;
    stage(Queue, &abi::Stage) -> Status;
    route(Queue, &abi::Route) -> Status;
    gemm(Queue, i32, &abi::Gemm) -> Status;
    combine(Queue, &abi::Combine) -> Status;
}

functions! {
    DecoderFunctions:
    map(Queue, &decoder::Map) -> Status;
    norm(Queue, &decoder::Norm) -> Status;
    gather(Queue, &decoder::Gather) -> Status;
    attention(Queue, &decoder::Attention) -> Status;
    record_begin(Queue) -> Status;
    record_end(Queue, &mut usize) -> Status;
    replay(Queue, usize) -> Status;
    record_destroy(i32, usize) -> Status;
}

pub struct Library {
    functions: Functions,
    decoder: Option<DecoderFunctions>,
}

impl Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Library {
    /// Loads the library for good: a GPU runtime cannot be unloaded safely.
    pub fn open(path: &Path) -> Result<&'static Self> {
        let failed = |error: libloading::Error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Error::Runtime(format!("cannot load the kernel library {}: {cause}", path.display()))
        };
        // SAFETY: the file is part of this product, and its initializers only register kernels.
        let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }.map_err(failed)?));
        // SAFETY: this one function has the same type in every version of the header.
        let version = unsafe { library.get::<unsafe extern "C" fn() -> i32>("nibble_abi_version").map_err(failed)?() };
        if version != abi::VERSION {
            return Err(Error::Runtime(format!(
                "{} has ABI version {version}, but this plugin needs {}: install both from one build",
                path.display(),
                abi::VERSION
            )));
        }
        // SAFETY: the version matches, and the library was leaked.
        let (functions, decoder) = unsafe { (Functions::bind(library), DecoderFunctions::bind(library)) };
        Ok(Box::leak(Box::new(Self { functions: functions.map_err(failed)?, decoder: decoder.ok() })))
    }

    pub fn decoder(&self) -> Result<&DecoderFunctions> {
        self.decoder
            .as_ref()
            .ok_or_else(|| Error::Runtime("the kernel library has only the quantized operators".into()))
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
