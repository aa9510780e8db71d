//! What the `ort` crate has no safe call for.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::ptr;

use onnxruntime_ep_nibble::ort::{Pairs, entry_point, sys};
use onnxruntime_ep_nibble::{CreateEpFactories, RegisterCustomOps};
use ort::{AsPointer, inputs};

use crate::host::{HOST, Route, api, real_api};
use crate::{dense, graph, matrix, rows, run, weights};

#[test]
fn an_old_runtime_gets_an_error_that_names_both_versions() {
    extern "C" fn old_api(version: u32) -> *const sys::OrtApi {
        if version <= 23 { real_api(version) } else { ptr::null() }
    }
    extern "C" fn old_version() -> *const c_char {
        c"1.23.2".as_ptr()
    }
    let base = sys::OrtApiBase { GetApi: Some(old_api), GetVersionString: Some(old_version) };
    // SAFETY: an export touches none of its other arguments until it has accepted the version.
    let results = unsafe {
        let factories = CreateEpFactories(ptr::null(), &base, ptr::null(), ptr::null_mut(), 0, ptr::null_mut());
        [factories, RegisterCustomOps(ptr::null_mut(), &base)].map(|status| api().check(status))
    };
    for result in results {
        assert_eq!(result.unwrap_err().to_string(), "Nibble needs ONNX Runtime 1.24 or newer, but this is 1.23.2");
    }
}

#[test]
fn a_panic_becomes_a_status() {
    extern "C" fn newer_version() -> *const c_char {
        c"1.99.0".as_ptr()
    }
    let base = sys::OrtApiBase { GetApi: Some(real_api), GetVersionString: Some(newer_version) };
    // SAFETY: the status is the real runtime's.
    let result = unsafe { api().check(entry_point(&base, |api| panic!("at version {}", api.version))) };
    assert_eq!(
        result.unwrap_err().to_string(),
        format!("internal error in Nibble: at version {}", sys::ORT_API_VERSION)
    );
}

/// The bytes that the second GPU's pool holds. No other test uses that GPU.
fn held() -> usize {
    let mut gpus = HOST.environment.devices().filter(|device| device.ep().unwrap() == "NibbleCudaExecutionProvider");
    let (api, gpu, mut allocator, mut map) = (api(), gpus.nth(1).unwrap(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the environment owns the allocator, and the map is ours.
    let stats = unsafe {
        let (environment, memory) = (HOST.environment.ptr().cast_mut().cast(), gpu.memory_info(false));
        api.check((*api.table).GetSharedAllocator.unwrap()(environment, memory.ptr().cast(), &mut allocator)).unwrap();
        api.check((*api.table).AllocatorGetStats.unwrap()(allocator, &mut map)).unwrap();
        Pairs::adopt(api, map).entries()
    };
    stats.iter().find(|(key, _)| key == "TotalAllocated").unwrap().1.parse().unwrap()
}

#[test]
fn a_device_gets_its_memory_back_when_its_last_session_goes() {
    let model = graph(weights(), vec![dense("x", "y")]).into_model();
    let [mut first, second] = [(); 2].map(|()| Route::Gpu(1).load(&model, &[]).unwrap());
    let after_load = held();
    run(&mut first, inputs!["x" => matrix(&rows(100))], 1);
    drop(first);
    assert!(0 < after_load && after_load < held(), "the pool keeps its blocks while a session lives");
    drop(second);
    assert_eq!(held(), 0);
}
