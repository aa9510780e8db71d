//! An ONNX Runtime plugin that runs `MatMulNBits`, `QMoE`, `MoE` and the decoders around them on its own kernels.

pub mod backend;
pub mod cpu;
mod custom_op;
mod devices;
mod ep;
pub mod error;
pub mod float;
pub mod gpu;
pub mod ops;
pub mod ort;
pub mod problem;
pub mod program;
pub mod quant;

use std::ffi::c_char;

use ort::sys::{OrtApiBase, OrtEpFactory, OrtLogger, OrtSessionOptions, OrtStatusPtr};

/// Overrides the three operators in the sessions that are made from `options`.
///
/// # Safety
/// Only ONNX Runtime calls this, as it loads a custom-op library.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn RegisterCustomOps(options: *mut OrtSessionOptions, base: *const OrtApiBase) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { ort::entry_point(base, |api| custom_op::register(api, options)) }
}

/// Makes a factory for each provider that can run on this machine.
///
/// # Safety
/// Only ONNX Runtime calls this, as it registers a provider library.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    _registration_name: *const c_char,
    base: *const OrtApiBase,
    logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise; `factories` has room for `capacity`.
    unsafe {
        ort::entry_point(base, |api| {
            *count = 0;
            for factory in ep::Factory::all(api, ort::Logger::new(api, logger))?.into_iter().take(capacity) {
                *factories.add(*count) = ort::export(factory);
                *count += 1;
            }
            Ok(())
        })
    }
}

/// # Safety
/// `factory` came from [`CreateEpFactories`], and is not used again.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ReleaseEpFactory(factory: *mut OrtEpFactory) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { ort::release::<ep::Factory>(factory) };
    std::ptr::null_mut()
}
