//! Finds the initializers that a session's options replace, through `AddInitializer`.
//!
//! A graph still shows the file's values for these, and the API cannot list them. It does refuse a name twice.

use std::ptr;

use super::{Api, Owned, c_string, call, fetch, function, sys};
use crate::error::Result;
use crate::program::Graph;

pub struct ReplacedInitializers {
    api: Api,
    options: Owned<sys::OrtSessionOptions>,
}

impl ReplacedInitializers {
    /// # Safety
    /// `options` is live.
    pub unsafe fn of(api: Api, options: *const sys::OrtSessionOptions) -> Result<Self> {
        // SAFETY: the caller's promise, and the copy is ours.
        let options =
            unsafe { Owned::new(fetch!(api, CloneSessionOptions(options))?, function!(api, ReleaseSessionOptions)) };
        Ok(Self { api, options })
    }

    /// Sets `is_replaced` on the graph's values.
    pub fn mark(&self, graph: &mut Graph) -> Result<()> {
        let (api, mut byte) = (self.api, 0_u8);
        // SAFETY: every object is ours, and the copy of the options never reads the tensor that it is given.
        unsafe {
            let memory = fetch!(api, CreateCpuMemoryInfo(sys::OrtDeviceAllocator, sys::OrtMemTypeDefault))?;
            let _release = Owned::new(memory, function!(api, ReleaseMemoryInfo));
            let (data, element) = ((&raw mut byte).cast(), sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
            let tensor = fetch!(api, CreateTensorWithDataAsOrtValue(memory, data, 1, ptr::null(), 0, element))?;
            let _release = Owned::new(tensor, function!(api, ReleaseValue));
            let copy = Self::of(api, self.options.get())?.options;
            for value in graph.values.iter_mut().filter(|value| !value.name.is_empty()) {
                value.is_replaced =
                    call!(api, AddInitializer(copy.get(), c_string(&value.name).as_ptr(), tensor)).is_err();
            }
        }
        Ok(())
    }
}
