//! A real ONNX Runtime, with the plugin and three mock GPUs in it.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::{env, fs, ptr};

use onnxruntime_ep_nibble::RegisterCustomOps;
use onnxruntime_ep_nibble::ort::{Api, sys};
use ort::AsPointer;
use ort::environment::Environment;
use ort::logging::LogLevel;
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use prost::Message;

use crate::onnx::Model;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Route {
    Cpu,
    /// The CUDA provider, on the mock GPU of this number.
    Gpu(usize),
    CustomOps,
    /// Custom ops on the CPU, registered as they are in a runtime that has a CUDA provider.
    CustomOpsBesideCuda,
    /// The CUDA provider in a session that also has [`Self::CustomOpsBesideCuda`].
    Both,
}

pub const ROUTES: [Route; 5] = [Route::Cpu, Route::Gpu(0), Route::CustomOps, Route::CustomOpsBesideCuda, Route::Both];

pub struct Host {
    pub environment: Environment,
    plugin: PathBuf,
}

pub static HOST: LazyLock<Host> = LazyLock::new(|| {
    // SAFETY: every test starts by waiting for this, so no other thread is reading the environment.
    unsafe {
        env::set_var("ORT_DISABLE_TELEMETRY", "1");
        env::set_var("NIBBLE_MOCK_DEVICES", "3");
    }
    let runtime = env::var("ORT_DYLIB_PATH").expect("ORT_DYLIB_PATH must name libonnxruntime.so; `make test` sets it");
    let environment = ort::init_from(runtime).unwrap().build().unwrap();
    let plugin = install_with_mock();
    environment.register_ep_library("nibble", &plugin).unwrap();
    Host { environment, plugin }
});

fn install_with_mock() -> PathBuf {
    let name = "libonnxruntime_ep_nibble.so";
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("routes");
    fs::create_dir_all(&folder).unwrap();
    fs::copy(env::current_exe().unwrap().with_file_name(name), folder.join(name)).unwrap();
    let status = Command::new("c++")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c++17", "-shared", "-fPIC", "-I.", "-Ikernels/include", "-include", "tests/mock/library.cc"])
        .args(["-x", "c++", "kernels/cuda/upload.cu", "-o"])
        .arg(folder.join("libnibble_cuda.so"))
        .status();
    assert!(status.unwrap().success(), "the mock kernel library does not compile");
    folder.join(name)
}

pub struct Loaded {
    pub session: Session,
    log: Arc<Mutex<Vec<String>>>,
}

impl Loaded {
    /// The lines in which our kernels have logged their choices.
    pub fn choices(&self) -> Vec<String> {
        self.log.lock().unwrap().iter().filter(|line| line.contains("variant=")).cloned().collect()
    }
}

impl Route {
    pub fn replaces_schemas(self) -> bool {
        !matches!(self, Self::Cpu | Self::Gpu(_))
    }

    pub fn load(self, model: &Model, config: &[(&str, &str)]) -> ort::Result<Loaded> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&log);
        let mut builder = Session::builder(&HOST.environment)?
            .with_logger(Arc::new(move |_, _, _, _, line| sink.lock().unwrap().push(line.to_owned())))?
            .with_log_level(LogLevel::Verbose)?;
        for (key, value) in config {
            builder = builder.with_config_entry(key, value)?;
        }
        let device = |name, index| HOST.environment.devices().filter(|device| device.ep().unwrap() == name).nth(index);
        let mut builder = match self {
            Self::Cpu => builder.with_devices(device("NibbleCpuExecutionProvider", 0), None)?,
            Self::Gpu(index) => builder.with_devices(device("NibbleCudaExecutionProvider", index), None)?,
            Self::CustomOps => builder.with_operator_library(&HOST.plugin)?,
            Self::CustomOpsBesideCuda => register_beside_cuda(builder),
            Self::Both => register_beside_cuda(builder).with_devices(device("NibbleCudaExecutionProvider", 0), None)?,
        };
        Ok(Loaded { session: builder.commit_from_memory(&model.encode_to_vec())?, log })
    }
}

/// The real runtime's functions, for API version 24.
pub extern "C" fn real_api(_version: u32) -> *const sys::OrtApi {
    LazyLock::force(&HOST);
    ptr::from_ref(ort::api()).cast()
}

pub fn api() -> Api {
    Api { table: real_api(24), ep_table: ptr::null(), version: 24, release: 24 }
}

fn register_beside_cuda(mut builder: SessionBuilder) -> SessionBuilder {
    unsafe extern "C" fn list(names: *mut *mut *mut c_char, count: *mut c_int) -> sys::OrtStatusPtr {
        // SAFETY: both are the caller's results.
        unsafe { (*names, *count) = (Box::into_raw(Box::new(c"CUDAExecutionProvider".as_ptr().cast_mut())), 1) };
        ptr::null_mut()
    }
    unsafe extern "C" fn release(names: *mut *mut c_char, _count: c_int) -> sys::OrtStatusPtr {
        // SAFETY: it came from `list`.
        drop(unsafe { Box::from_raw(names) });
        ptr::null_mut()
    }
    extern "C" fn patched_api(version: u32) -> *const sys::OrtApi {
        static TABLE: OnceLock<sys::OrtApi> = OnceLock::new();
        TABLE.get_or_init(|| {
            let mut table = sys::OrtApi::default();
            // SAFETY: ours is the longer table, and starts with the same functions.
            unsafe { (&raw mut table).cast::<ort::sys::OrtApi>().copy_from(real_api(version).cast(), 1) };
            sys::OrtApi { GetAvailableProviders: Some(list), ReleaseAvailableProviders: Some(release), ..table }
        })
    }
    extern "C" fn version() -> *const c_char {
        c"1.24.0".as_ptr()
    }
    let base = sys::OrtApiBase { GetApi: Some(patched_api), GetVersionString: Some(version) };
    // SAFETY: the options are live, and `base` is read only during the call.
    assert!(unsafe { RegisterCustomOps(builder.ptr_mut().cast(), &base) }.is_null());
    builder
}
