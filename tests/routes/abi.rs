//! What the `ort` crate has no safe call for.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::ptr;

use onnxruntime_ep_nibble::float::Float;
use onnxruntime_ep_nibble::ort::{Owned, Pairs, entry_point, onnx_type, sys};
use onnxruntime_ep_nibble::{CreateEpFactories, RegisterCustomOps};
use ort::{AsPointer, inputs};

use crate::host::{HOST, Route, api, real_api};
use crate::{W, WIDTH, dense, graph, matrix, rows, run, weights};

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

/// The environment's allocator for a GPU.
fn allocator(index: usize) -> *mut sys::OrtAllocator {
    let mut gpus = HOST.environment.devices().filter(|device| device.ep().unwrap() == "NibbleCudaExecutionProvider");
    let (api, gpu, mut allocator) = (api(), gpus.nth(index).unwrap(), ptr::null_mut());
    let (environment, memory) = (HOST.environment.ptr().cast_mut().cast(), gpu.memory_info(false));
    // SAFETY: both are live.
    unsafe { api.check((*api.table).GetSharedAllocator.unwrap()(environment, memory.ptr().cast(), &mut allocator)) }
        .unwrap();
    allocator
}

#[test]
fn a_tensor_travels_between_gpus() {
    let (api, first, last) = (api(), matrix(&rows(1)), matrix(&[0.0; WIDTH]));
    // SAFETY: every value is live until the end, and the new ones are ours.
    unsafe {
        let on_gpus = [0, 2].map(|index| {
            let (create, mut value) = ((*api.table).CreateTensorAsOrtValue.unwrap(), ptr::null_mut());
            api.check(create(allocator(index), [1, W].as_ptr(), 2, onnx_type(Float::F32), &mut value)).unwrap();
            Owned::new(value, (*api.table).ReleaseValue.unwrap())
        });
        let stops = [first.ptr().cast_mut().cast(), on_gpus[0].get(), on_gpus[1].get(), last.ptr().cast_mut().cast()];
        for leg in stops.windows(2) {
            let (copy, environment) = ((*api.table).CopyTensors.unwrap(), HOST.environment.ptr().cast());
            api.check(copy(environment, &leg[0].cast_const(), &leg[1], ptr::null_mut(), 1)).unwrap();
        }
    }
    assert_eq!(last.extract_tensor().1, rows(1));
}

/// The bytes that the second GPU's pool holds. No other test uses that GPU.
fn held() -> usize {
    let (api, mut map) = (api(), ptr::null_mut());
    // SAFETY: the environment owns the allocator, and the map is ours.
    let stats = unsafe {
        api.check((*api.table).AllocatorGetStats.unwrap()(allocator(1), &mut map)).unwrap();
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
