//! A factory per provider name: it lists that provider's devices, and makes what a session needs on one.

use std::ffi::{CStr, c_char};
use std::num::NonZero;
use std::{ptr, thread};

use super::allocator::{Allocator, memory_info};
use super::domain::own_domain;
use super::memory_calls;
use super::provider::Provider;
use super::stream::SyncStream;
use super::transfer::{Transfer, find_device};
use crate::devices::Target;
use crate::error::{Error, Result};
use crate::ort::{self, Api, Exported, Logger, Owned, Pairs, array, call, export, fetch, function, method, sys};
use crate::{cpu, gpu};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");

/// A kind of GPU, as the runtime is told of it.
pub(super) struct Family {
    pub provider: &'static CStr,
    /// With the vendor's PCI id, the runtime takes our memory and that of the vendor's own provider to be one.
    pub vendor_id: u32,
    vendor: &'static CStr,
    kind: gpu::Kind,
}

static FAMILIES: [Family; 2] = [
    Family { provider: c"NibbleCudaExecutionProvider", vendor_id: 0x10de, vendor: c"NVIDIA", kind: gpu::Kind::Cuda },
    Family { provider: c"NibbleXpuExecutionProvider", vendor_id: 0x8086, vendor: c"Intel", kind: gpu::Kind::Xpu },
];

pub struct Factory {
    api: Api,
    /// `None` for the CPU.
    family: Option<&'static Family>,
    gpus: Vec<Gpu>,
}

/// The runtime's own list of GPUs misses some and has others that a container cannot use, so we make the entries.
struct Gpu {
    device: &'static gpu::Device,
    hardware: Owned<sys::OrtHardwareDevice>,
    memory: Owned<sys::OrtMemoryInfo>,
}

impl Factory {
    /// The fastest provider first.
    pub fn all(api: Api, logger: Logger) -> Result<Vec<Self>> {
        let mut factories = Vec::new();
        for family in &FAMILIES {
            match gpu::devices(family.kind) {
                Ok(devices) => {
                    let gpus = devices.iter().map(|device| Gpu::new(api, family, device)).collect::<Result<_>>()?;
                    factories.push(Self { api, family: Some(family), gpus });
                }
                Err(reason) => {
                    let line = format!("{} is not offered: {reason}", family.provider.to_string_lossy());
                    // Whoever asks for the emulator wants to know.
                    if gpu::is_emulated(family.kind) { logger.warning(&line) } else { logger.info(&line) }
                }
            }
        }
        factories.push(Self { api, family: None, gpus: Vec::new() });
        Ok(factories)
    }

    fn name(&self) -> &'static CStr {
        self.family.map_or(c"NibbleCpuExecutionProvider", |family| family.provider)
    }

    fn devices(&self) -> Vec<&'static gpu::Device> {
        self.gpus.iter().map(|gpu| gpu.device).collect()
    }

    /// # Safety
    /// `memory` is live.
    unsafe fn device_of(&self, memory: *const sys::OrtMemoryDevice) -> Option<(&'static Family, &'static gpu::Device)> {
        let family = self.family?;
        // SAFETY: the caller's promise.
        Some((family, unsafe { find_device(self.api, family, &self.devices(), memory) }?))
    }

    /// # Safety
    /// `table` is this factory's, and `found` is the runtime's list of hardware.
    unsafe fn entries(
        &self,
        table: *mut sys::OrtEpFactory,
        found: &[*const sys::OrtHardwareDevice],
    ) -> Result<Vec<Owned<sys::OrtEpDevice>>> {
        let api = self.api;
        // SAFETY: the caller's promise; the metadata is copied, and the memory info lives as long as the factory.
        unsafe {
            let entry = |hardware, name: &str, variants: Vec<String>| -> Result<_> {
                let threads = thread::available_parallelism().map_or(1, NonZero::get).to_string();
                let (variants, calls) = (variants.join(","), memory_calls::address().to_string());
                let metadata =
                    [("name", name), ("variants", &variants), ("host_threads", &threads), ("memory_calls", &calls)];
                let metadata = Pairs::new(api, &metadata);
                let entry = fetch!(api, ep.CreateEpDevice(table, hardware, metadata.map.get(), ptr::null()))?;
                Ok(Owned::new(entry, function!(api, ep.ReleaseEpDevice)))
            };
            if self.family.is_none() {
                let is_cpu =
                    |&&device: &&_| function!(api, HardwareDevice_Type)(device) == sys::OrtHardwareDeviceType_CPU;
                return found
                    .iter()
                    .filter(is_cpu)
                    .take(1)
                    .map(|&cpu| entry(cpu, &cpu_name(), cpu::variant_names()))
                    .collect();
            }
            let gpu_entry = |gpu: &Gpu| {
                let entry = entry(gpu.hardware.get(), gpu.device.name(), gpu.device.variant_names())?;
                call!(api, ep.EpDevice_AddAllocatorInfo(entry.get(), gpu.memory.get())).map(|()| entry)
            };
            self.gpus.iter().map(gpu_entry).collect()
        }
    }

    fn target(&self, hardware: &[*const sys::OrtHardwareDevice]) -> Result<Target> {
        let gpu = self.gpus.iter().find(|gpu| hardware == [gpu.hardware.get().cast_const()]);
        match (self.family, gpu) {
            (None, _) => Ok(Target::Cpu),
            (_, Some(gpu)) => Ok(Target::Gpu(gpu.device)),
            (_, None) => Err(Error::Invalid(format!(
                "{} runs a session on one of its devices, but was given {}",
                self.name().to_string_lossy(),
                hardware.len()
            ))),
        }
    }
}

impl Gpu {
    fn new(api: Api, family: &Family, device: &'static gpu::Device) -> Result<Self> {
        let (kind, id, vendor) = (sys::OrtHardwareDeviceType_GPU, device.index() as u32, family.vendor.as_ptr());
        // SAFETY: the name is copied, and the result is ours.
        let hardware = unsafe {
            let hardware = fetch!(api, ep.CreateHardwareDevice(kind, family.vendor_id, id, vendor, ptr::null()))?;
            Owned::new(hardware, function!(api, ep.ReleaseHardwareDevice))
        };
        Ok(Self { device, hardware, memory: memory_info(api, family, device)? })
    }
}

fn cpu_name() -> String {
    let facts = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = facts.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or("CPU", |(_, name)| name.trim()).to_owned()
}

impl Exported for Factory {
    type Table = sys::OrtEpFactory;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtEpFactory {
            ort_version_supported: self.api.version,
            GetName: Some(name),
            GetVendor: Some(vendor),
            GetVendorId: Some(vendor_id),
            GetVersion: Some(version),
            GetSupportedDevices: Some(supported_devices),
            CreateEp: Some(create_provider),
            ReleaseEp: Some(release_child::<Provider>),
            CreateAllocator: Some(create_allocator),
            ReleaseAllocator: Some(release_child::<Allocator>),
            CreateDataTransfer: Some(create_transfer),
            IsStreamAware: Some(is_stream_aware),
            CreateSyncStreamForDevice: Some(create_stream),
            GetNumCustomOpDomains: Some(count_domains),
            GetCustomOpDomains: Some(list_domains),
            ..Default::default()
        }
    }
}

unsafe extern "C" fn name(this: *const sys::OrtEpFactory) -> *const c_char {
    // SAFETY: the table's contract.
    unsafe { ort::state::<Factory>(this) }.name().as_ptr()
}

extern "C" fn vendor(_: *const sys::OrtEpFactory) -> *const c_char {
    c"Nibble".as_ptr()
}

/// The provider's maker has no PCI id.
extern "C" fn vendor_id(_: *const sys::OrtEpFactory) -> u32 {
    0
}

extern "C" fn version(_: *const sys::OrtEpFactory) -> *const c_char {
    VERSION.as_ptr().cast()
}

unsafe extern "C" fn is_stream_aware(this: *const sys::OrtEpFactory) -> bool {
    // SAFETY: the table's contract.
    unsafe { ort::state::<Factory>(this) }.family.is_some()
}

unsafe extern "C" fn release_child<T: Exported>(_: *mut sys::OrtEpFactory, child: *mut T::Table) {
    // SAFETY: the table's contract.
    unsafe { ort::release::<T>(child) }
}

unsafe extern "C" fn supported_devices(
    this: *mut sys::OrtEpFactory,
    found: *const *const sys::OrtHardwareDevice,
    found_count: usize,
    entries: *mut *mut sys::OrtEpDevice,
    capacity: usize,
    count: *mut usize,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |factory: &Factory| {
            *count = 0;
            for entry in factory.entries(this, array(found, found_count))?.into_iter().take(capacity) {
                *entries.add(*count) = entry.into_raw();
                *count += 1;
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn create_provider(
    this: *mut sys::OrtEpFactory,
    hardware: *const *const sys::OrtHardwareDevice,
    _metadata: *const *const sys::OrtKeyValuePairs,
    count: usize,
    options: *const sys::OrtSessionOptions,
    logger: *const sys::OrtLogger,
    out: *mut *mut sys::OrtEp,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract; the logger is the session's, which outlives its providers.
    unsafe {
        method(this, |factory: &Factory| {
            let (api, target) = (factory.api, factory.target(array(hardware, count))?);
            *out = export(Provider::new(api, factory.name(), target, options, Logger::new(api, logger))?);
            Ok(())
        })
    }
}

unsafe extern "C" fn create_allocator(
    this: *mut sys::OrtEpFactory,
    memory: *const sys::OrtMemoryInfo,
    _options: *const sys::OrtKeyValuePairs,
    out: *mut *mut sys::OrtAllocator,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract. Null asks for the runtime's own CPU allocator.
    unsafe {
        method(this, |factory: &Factory| {
            let api = factory.api;
            *out = ptr::null_mut();
            if !memory.is_null()
                && let Some((family, device)) = factory.device_of(function!(api, ep.MemoryInfo_GetMemoryDevice)(memory))
            {
                *out = export(Allocator::new(api, family, device)?);
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn create_transfer(
    this: *mut sys::OrtEpFactory,
    out: *mut *mut sys::OrtDataTransferImpl,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |factory: &Factory| {
            let transfer =
                factory.family.map(|family| Transfer { api: factory.api, family, devices: factory.devices() });
            *out = transfer.map_or(ptr::null_mut(), export);
            Ok(())
        })
    }
}

unsafe extern "C" fn create_stream(
    this: *mut sys::OrtEpFactory,
    memory: *const sys::OrtMemoryDevice,
    _options: *const sys::OrtKeyValuePairs,
    out: *mut *mut sys::OrtSyncStreamImpl,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |factory: &Factory| {
            let stream = factory.device_of(memory).map(|(_, device)| SyncStream::new(factory.api, device));
            *out = stream.transpose()?.map_or(ptr::null_mut(), export);
            Ok(())
        })
    }
}

unsafe extern "C" fn count_domains(_: *mut sys::OrtEpFactory, count: *mut usize) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { *count = 1 };
    ptr::null_mut()
}

unsafe extern "C" fn list_domains(
    this: *mut sys::OrtEpFactory,
    domains: *mut *mut sys::OrtCustomOpDomain,
    _count: usize,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract; there is room for as many as `count_domains` gave.
    unsafe { method(this, |factory: &Factory| own_domain(factory.api).map(|domain| *domains = domain)) }
}
