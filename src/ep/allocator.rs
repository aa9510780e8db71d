//! The runtime's tensors on a device, from the device's pool.

use std::ffi::c_void;
use std::ptr;

use super::factory::Family;
use crate::backend::Pointer;
use crate::error::Result;
use crate::gpu::Device;
use crate::ort::{self, Api, Exported, Owned, Pairs, contain, fetch, function, method, sys};

pub(super) struct Allocator {
    api: Api,
    device: &'static Device,
    memory: Owned<sys::OrtMemoryInfo>,
}

pub(super) fn memory_info(api: Api, family: &Family, device: &Device) -> Result<Owned<sys::OrtMemoryInfo>> {
    let (name, id) = (family.provider.as_ptr(), device.index() as i32);
    let (gpu, default) = (sys::OrtMemoryInfoDeviceType_GPU, sys::OrtDeviceMemoryType_DEFAULT);
    // SAFETY: the name is static, and the result is ours.
    unsafe {
        let info =
            fetch!(api, CreateMemoryInfo_V2(name, gpu, family.vendor_id, id, default, 0, sys::OrtDeviceAllocator))?;
        Ok(Owned::new(info, function!(api, ReleaseMemoryInfo)))
    }
}

impl Allocator {
    pub fn new(api: Api, family: &Family, device: &'static Device) -> Result<Self> {
        Ok(Self { api, device, memory: memory_info(api, family, device)? })
    }
}

impl Exported for Allocator {
    type Table = sys::OrtAllocator;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtAllocator {
            version: self.api.version,
            Alloc: Some(allocate),
            Reserve: Some(allocate),
            Free: Some(free),
            Info: Some(info),
            GetStats: Some(stats),
            ..Default::default()
        }
    }
}

/// Null on failure, which whoever first touches the tensor reports.
unsafe extern "C" fn allocate(this: *mut sys::OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: the table's contract.
    let device = unsafe { ort::state::<Allocator>(this) }.device;
    let block = contain(|| device.allocate(bytes)).flatten().map_err(ort::note_failed_allocation);
    block.map_or(ptr::null_mut(), |block| block.0 as *mut c_void)
}

unsafe extern "C" fn free(this: *mut sys::OrtAllocator, block: *mut c_void) {
    // SAFETY: the table's contract.
    let device = unsafe { ort::state::<Allocator>(this) }.device;
    if !block.is_null() {
        // The runtime takes no error here.
        let _ = contain(|| device.free(Pointer(block.expose_provenance())));
    }
}

unsafe extern "C" fn info(this: *const sys::OrtAllocator) -> *const sys::OrtMemoryInfo {
    // SAFETY: the table's contract.
    unsafe { ort::state::<Allocator>(this) }.memory.get()
}

/// For the whole device: the weights and scratch of every session count too.
unsafe extern "C" fn stats(this: *const sys::OrtAllocator, out: *mut *mut sys::OrtKeyValuePairs) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |allocator: &Allocator| {
            let stats = allocator.device.stats();
            let [in_use, reserved, peak] = [stats.in_use, stats.reserved, stats.peak_reserved].map(|n| n.to_string());
            let limit = allocator.device.cap().map_or("-1".into(), |cap| cap.to_string());
            let entries = [("Limit", &*limit), ("InUse", &in_use), ("TotalAllocated", &reserved), ("MaxInUse", &peak)];
            *out = Pairs::new(allocator.api, &entries).map.into_raw();
            Ok(())
        })
    }
}
