//! The functions of a kernel library. Made by `src/backend/generate.sh`.
#![allow(dead_code, clippy::undocumented_unsafe_blocks)]
use crate::backend::abi::*;
use crate::backend::{Pointer, Stream};
use core::ffi;
pub struct Functions {
    __library: ::libloading::Library,
    pub abi_version: unsafe extern "C" fn() -> i32,
    pub last_error: unsafe extern "C" fn() -> *const ffi::c_char,
    pub device_count: unsafe extern "C" fn(count: *mut i32) -> Status,
    pub device_info: unsafe extern "C" fn(device: i32, info: *mut DeviceInfo) -> Status,
    pub current_device: unsafe extern "C" fn(device: *mut i32) -> Status,
    pub allocate: unsafe extern "C" fn(device: i32, bytes: usize, pointer: *mut Pointer) -> Status,
    pub free: unsafe extern "C" fn(device: i32, pointer: Pointer) -> Status,
    pub stream_create: unsafe extern "C" fn(device: i32, stream: *mut Stream) -> Status,
    pub stream_synchronize: unsafe extern "C" fn(queue: Queue) -> Status,
    pub copy: unsafe extern "C" fn(queue: Queue, to: Pointer, from: Pointer, bytes: usize) -> Status,
    pub find_kernel: unsafe extern "C" fn(name: *const ffi::c_char, kernel: *mut i32) -> Status,
    pub stage: unsafe extern "C" fn(queue: Queue, stage: *const Stage) -> Status,
    pub route: unsafe extern "C" fn(queue: Queue, route: *const Route) -> Status,
    pub gemm: unsafe extern "C" fn(queue: Queue, kernel: i32, gemm: *const Gemm) -> Status,
    pub combine: unsafe extern "C" fn(queue: Queue, combine: *const Combine) -> Status,
}
impl Functions {
    pub unsafe fn new<P>(path: P) -> Result<Self, ::libloading::Error>
    where
        P: ::libloading::AsFilename,
    {
        let library = unsafe { ::libloading::Library::new(path) }?;
        unsafe { Self::from_library(library) }
    }
    pub unsafe fn from_library<L>(library: L) -> Result<Self, ::libloading::Error>
    where
        L: Into<::libloading::Library>,
    {
        let __library = library.into();
        let abi_version = unsafe { __library.get(b"nibble_abi_version\0") }.map(|sym| *sym)?;
        let last_error = unsafe { __library.get(b"nibble_last_error\0") }.map(|sym| *sym)?;
        let device_count = unsafe { __library.get(b"nibble_device_count\0") }.map(|sym| *sym)?;
        let device_info = unsafe { __library.get(b"nibble_device_info\0") }.map(|sym| *sym)?;
        let current_device = unsafe { __library.get(b"nibble_current_device\0") }.map(|sym| *sym)?;
        let allocate = unsafe { __library.get(b"nibble_allocate\0") }.map(|sym| *sym)?;
        let free = unsafe { __library.get(b"nibble_free\0") }.map(|sym| *sym)?;
        let stream_create = unsafe { __library.get(b"nibble_stream_create\0") }.map(|sym| *sym)?;
        let stream_synchronize = unsafe { __library.get(b"nibble_stream_synchronize\0") }.map(|sym| *sym)?;
        let copy = unsafe { __library.get(b"nibble_copy\0") }.map(|sym| *sym)?;
        let find_kernel = unsafe { __library.get(b"nibble_find_kernel\0") }.map(|sym| *sym)?;
        let stage = unsafe { __library.get(b"nibble_stage\0") }.map(|sym| *sym)?;
        let route = unsafe { __library.get(b"nibble_route\0") }.map(|sym| *sym)?;
        let gemm = unsafe { __library.get(b"nibble_gemm\0") }.map(|sym| *sym)?;
        let combine = unsafe { __library.get(b"nibble_combine\0") }.map(|sym| *sym)?;
        Ok(Functions {
            __library,
            abi_version,
            last_error,
            device_count,
            device_info,
            current_device,
            allocate,
            free,
            stream_create,
            stream_synchronize,
            copy,
            find_kernel,
            stage,
            route,
            gemm,
            combine,
        })
    }
    pub unsafe fn nibble_abi_version(&self) -> i32 {
        unsafe { (self.abi_version)() }
    }
    pub unsafe fn nibble_last_error(&self) -> *const ffi::c_char {
        unsafe { (self.last_error)() }
    }
    pub unsafe fn nibble_device_count(&self, count: *mut i32) -> Status {
        unsafe { (self.device_count)(count) }
    }
    pub unsafe fn nibble_device_info(&self, device: i32, info: *mut DeviceInfo) -> Status {
        unsafe { (self.device_info)(device, info) }
    }
    pub unsafe fn nibble_current_device(&self, device: *mut i32) -> Status {
        unsafe { (self.current_device)(device) }
    }
    pub unsafe fn nibble_allocate(&self, device: i32, bytes: usize, pointer: *mut Pointer) -> Status {
        unsafe { (self.allocate)(device, bytes, pointer) }
    }
    pub unsafe fn nibble_free(&self, device: i32, pointer: Pointer) -> Status {
        unsafe { (self.free)(device, pointer) }
    }
    pub unsafe fn nibble_stream_create(&self, device: i32, stream: *mut Stream) -> Status {
        unsafe { (self.stream_create)(device, stream) }
    }
    pub unsafe fn nibble_stream_synchronize(&self, queue: Queue) -> Status {
        unsafe { (self.stream_synchronize)(queue) }
    }
    pub unsafe fn nibble_copy(&self, queue: Queue, to: Pointer, from: Pointer, bytes: usize) -> Status {
        unsafe { (self.copy)(queue, to, from, bytes) }
    }
    pub unsafe fn nibble_find_kernel(&self, name: *const ffi::c_char, kernel: *mut i32) -> Status {
        unsafe { (self.find_kernel)(name, kernel) }
    }
    pub unsafe fn nibble_stage(&self, queue: Queue, stage: *const Stage) -> Status {
        unsafe { (self.stage)(queue, stage) }
    }
    pub unsafe fn nibble_route(&self, queue: Queue, route: *const Route) -> Status {
        unsafe { (self.route)(queue, route) }
    }
    pub unsafe fn nibble_gemm(&self, queue: Queue, kernel: i32, gemm: *const Gemm) -> Status {
        unsafe { (self.gemm)(queue, kernel, gemm) }
    }
    pub unsafe fn nibble_combine(&self, queue: Queue, combine: *const Combine) -> Status {
        unsafe { (self.combine)(queue, combine) }
    }
}
pub struct StreamFunctions {
    __library: ::libloading::Library,
    pub record_begin: unsafe extern "C" fn(queue: Queue) -> Status,
    pub record_end: unsafe extern "C" fn(queue: Queue, recording: *mut Pointer) -> Status,
    pub replay: unsafe extern "C" fn(queue: Queue, recording: Pointer) -> Status,
    pub record_destroy: unsafe extern "C" fn(device: i32, recording: Pointer) -> Status,
    pub stream_follow: unsafe extern "C" fn(queue: Queue, leader_stream: Stream) -> Status,
    pub pin: unsafe extern "C" fn(device: i32, pointer: Pointer, bytes: usize) -> Status,
    pub unpin: unsafe extern "C" fn(device: i32, pointer: Pointer) -> Status,
    pub stream_sleep: unsafe extern "C" fn(queue: Queue) -> Status,
    pub allocate_pinned: unsafe extern "C" fn(device: i32, bytes: usize, pointer: *mut Pointer) -> Status,
    pub free_bytes: unsafe extern "C" fn(device: i32, bytes: *mut usize) -> Status,
    pub upload: unsafe extern "C" fn(queue: Queue, upload: *const Upload) -> Status,
}
impl StreamFunctions {
    pub unsafe fn new<P>(path: P) -> Result<Self, ::libloading::Error>
    where
        P: ::libloading::AsFilename,
    {
        let library = unsafe { ::libloading::Library::new(path) }?;
        unsafe { Self::from_library(library) }
    }
    pub unsafe fn from_library<L>(library: L) -> Result<Self, ::libloading::Error>
    where
        L: Into<::libloading::Library>,
    {
        let __library = library.into();
        let record_begin = unsafe { __library.get(b"nibble_record_begin\0") }.map(|sym| *sym)?;
        let record_end = unsafe { __library.get(b"nibble_record_end\0") }.map(|sym| *sym)?;
        let replay = unsafe { __library.get(b"nibble_replay\0") }.map(|sym| *sym)?;
        let record_destroy = unsafe { __library.get(b"nibble_record_destroy\0") }.map(|sym| *sym)?;
        let stream_follow = unsafe { __library.get(b"nibble_stream_follow\0") }.map(|sym| *sym)?;
        let pin = unsafe { __library.get(b"nibble_pin\0") }.map(|sym| *sym)?;
        let unpin = unsafe { __library.get(b"nibble_unpin\0") }.map(|sym| *sym)?;
        let stream_sleep = unsafe { __library.get(b"nibble_stream_sleep\0") }.map(|sym| *sym)?;
        let allocate_pinned = unsafe { __library.get(b"nibble_allocate_pinned\0") }.map(|sym| *sym)?;
        let free_bytes = unsafe { __library.get(b"nibble_free_bytes\0") }.map(|sym| *sym)?;
        let upload = unsafe { __library.get(b"nibble_upload\0") }.map(|sym| *sym)?;
        Ok(StreamFunctions {
            __library,
            record_begin,
            record_end,
            replay,
            record_destroy,
            stream_follow,
            pin,
            unpin,
            stream_sleep,
            allocate_pinned,
            free_bytes,
            upload,
        })
    }
    pub unsafe fn nibble_record_begin(&self, queue: Queue) -> Status {
        unsafe { (self.record_begin)(queue) }
    }
    pub unsafe fn nibble_record_end(&self, queue: Queue, recording: *mut Pointer) -> Status {
        unsafe { (self.record_end)(queue, recording) }
    }
    pub unsafe fn nibble_replay(&self, queue: Queue, recording: Pointer) -> Status {
        unsafe { (self.replay)(queue, recording) }
    }
    pub unsafe fn nibble_record_destroy(&self, device: i32, recording: Pointer) -> Status {
        unsafe { (self.record_destroy)(device, recording) }
    }
    pub unsafe fn nibble_stream_follow(&self, queue: Queue, leader_stream: Stream) -> Status {
        unsafe { (self.stream_follow)(queue, leader_stream) }
    }
    pub unsafe fn nibble_pin(&self, device: i32, pointer: Pointer, bytes: usize) -> Status {
        unsafe { (self.pin)(device, pointer, bytes) }
    }
    pub unsafe fn nibble_unpin(&self, device: i32, pointer: Pointer) -> Status {
        unsafe { (self.unpin)(device, pointer) }
    }
    pub unsafe fn nibble_stream_sleep(&self, queue: Queue) -> Status {
        unsafe { (self.stream_sleep)(queue) }
    }
    pub unsafe fn nibble_allocate_pinned(&self, device: i32, bytes: usize, pointer: *mut Pointer) -> Status {
        unsafe { (self.allocate_pinned)(device, bytes, pointer) }
    }
    pub unsafe fn nibble_free_bytes(&self, device: i32, bytes: *mut usize) -> Status {
        unsafe { (self.free_bytes)(device, bytes) }
    }
    pub unsafe fn nibble_upload(&self, queue: Queue, upload: *const Upload) -> Status {
        unsafe { (self.upload)(queue, upload) }
    }
}
