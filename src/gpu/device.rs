//! The GPUs that a kernel library finds, each with its memory and its compute stream.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::{LazyLock, Mutex, OnceLock};

use super::abi::{self, Queue};
use super::ledger::{Costs, Ledger};
use super::library::{Library, beside_plugin};
use super::offload::{self, CopyStreams};
use super::pool::{Driver, MemoryStats, Pool};
use super::readback::Readback;
use super::recording::Graphs;
use super::scratch::SharedBlocks;
use super::slabs::Slabs;
use super::uploads::Uploads;
use super::{Kind, Pointer, Stream, lock};
use crate::backend::Transfer;
use crate::error::{Error, Result};
use crate::gpu::plan::planner::Variant;
use crate::gpu::plan::tile::Machine;
use crate::gpu::plan::variants::{Element, VARIANTS};

/// The devices that our kernels run on: at least one, or the reason why there is none.
pub fn devices(kind: Kind) -> Result<&'static [Device]> {
    static FOUND: [OnceLock<Result<Vec<Device>>>; 2] = [const { OnceLock::new() }; 2];
    FOUND[kind as usize].get_or_init(|| enumerate(kind, open(kind)?)).as_deref().map_err(Clone::clone)
}

/// Whether the devices of this kind are the emulator's. The variable is read once, as the library is loaded once.
pub fn is_emulated(kind: Kind) -> bool {
    static ASKED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("NIBBLE_XPU_EMULATOR").is_some_and(|value| value == "1"));
    kind == Kind::Xpu && *ASKED
}

fn open(kind: Kind) -> Result<&'static Library> {
    if kind == Kind::Cuda {
        return Library::open(&beside_plugin("libnibble_cuda.so")?, kind);
    }
    let path = beside_plugin(if is_emulated(kind) { "libnibble_xpu_emulator.so" } else { "libnibble_xpu.so" })?;
    Library::open(&path, kind).map_err(|error| {
        let advice = if path.exists() {
            "it needs Intel's SYCL runtime: `pip install intel-sycl-rt==2025.3.2`, or oneAPI 2025.3"
        } else {
            "`NIBBLE_BACKENDS=xpu make build` builds it"
        };
        Error::Runtime(format!("{error} ({advice})"))
    })
}

/// The device that the calling thread has selected.
pub fn current_device(kind: Kind) -> Result<&'static Device> {
    let devices = devices(kind)?;
    let (library, mut ordinal) = (devices[0].library, 0);
    // SAFETY: it only writes `ordinal`.
    library.check(unsafe { (library.current_device)(&mut ordinal) })?;
    let device = devices.iter().find(|device| device.ordinal == ordinal);
    device.ok_or_else(|| Error::Runtime(format!("the kernel library holds no code that GPU {ordinal} runs")))
}

pub(super) fn enumerate(kind: Kind, library: &'static Library) -> Result<Vec<Device>> {
    let mut count = 0;
    // SAFETY: it only writes `count`.
    library.check(unsafe { (library.device_count)(&mut count) })?;
    let (mut devices, mut reasons) = (Vec::new(), String::new());
    for ordinal in 0..count {
        match Device::new(kind, library, ordinal) {
            Ok(device) => devices.push(device),
            Err(error) => reasons += &format!("; GPU {ordinal}: {error}"),
        }
    }
    if devices.is_empty() { Err(Error::Runtime(format!("no usable GPU was found{reasons}"))) } else { Ok(devices) }
}

/// A build holds all of these kernels or none, so one stands for the rest.
fn holds_sm90a_kernels(library: &Library) -> bool {
    let variant = VARIANTS.iter().find(|variant| variant.needs_sm90a());
    variant.is_some_and(|variant| library.kernel(variant.kernel_name(Element::F16, variant.forms()[0])).is_ok())
}

pub(super) struct Heap {
    library: &'static Library,
    ordinal: i32,
}

impl Driver for Heap {
    fn allocate(&self, bytes: usize) -> Result<Pointer> {
        let mut pointer = Pointer::NULL;
        // SAFETY: it only writes `pointer`.
        self.library.check(unsafe { (self.library.allocate)(self.ordinal, bytes, &mut pointer) })?;
        Ok(pointer)
    }

    fn free(&self, pointer: Pointer) {
        // This fails only once the device or the process is going down, and the memory goes with them.
        // SAFETY: the pool frees each of its allocations once.
        unsafe { (self.library.free)(self.ordinal, pointer) };
    }
}

pub struct Device {
    pub(super) library: &'static Library,
    pub(super) machine: Machine,
    pub(super) scratch_blocks: SharedBlocks,
    pub(super) weight_slabs: Slabs,
    /// The stream on which launches are recorded.
    pub(super) recorder: Mutex<Option<Stream>>,
    pub(super) graphs: Graphs,
    pub(super) readback: Readback,
    pub(super) copy_streams: CopyStreams,
    pub(super) uploads: Uploads,
    kind: Kind,
    ordinal: i32,
    name: String,
    stream: Mutex<Option<Stream>>,
    pub(super) pool: Mutex<Pool<Heap>>,
}

impl Device {
    fn new(kind: Kind, library: &'static Library, ordinal: i32) -> Result<Self> {
        let mut info = abi::DeviceInfo::default();
        // SAFETY: it only writes `info`.
        library.check(unsafe { (library.device_info)(ordinal, &mut info) })?;
        let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&info.name))
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        if info.has_kernels == 0 {
            let detail = match kind {
                Kind::Cuda => format!("sm_{}", info.capability),
                Kind::Xpu => "it needs the matrix engines of Xe2, Xe-HPC or later".into(),
            };
            return Err(Error::Runtime(format!("the kernel library holds no code for {name} ({detail})")));
        }
        let machine = Machine {
            multiprocessors: info.multiprocessors as usize,
            shared_bytes_per_block: info.shared_bytes_per_block as usize,
            shared_bytes_per_multiprocessor: info.shared_bytes_per_multiprocessor as usize,
            has_sm90a: info.capability == 90 && holds_sm90a_kernels(library),
        };
        let is_known = kind == Kind::Cuda && library.has_driver();
        let costs = if is_known { Costs::of_cuda(machine.multiprocessors, info.capability) } else { Costs::NONE };
        let pool = Mutex::new(Pool::new(Heap { library, ordinal }, Ledger::new(costs, info.memory_bytes as usize)));
        Ok(Self {
            library,
            machine,
            scratch_blocks: SharedBlocks::default(),
            weight_slabs: Slabs::default(),
            recorder: None.into(),
            graphs: Graphs::default(),
            readback: Readback::default(),
            copy_streams: CopyStreams::default(),
            uploads: Uploads::default(),
            kind,
            ordinal,
            name,
            stream: None.into(),
            pool,
        })
    }

    /// The driver's number for the device. [`devices`] leaves out those without kernels, so it is no index into that.
    pub fn index(&self) -> usize {
        self.ordinal as usize
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn machine(&self) -> Machine {
        self.machine
    }

    pub fn variant_names(&self) -> Vec<String> {
        Variant::all(self.kind, &self.machine).into_iter().map(Variant::name).collect()
    }

    /// The families of [`Self::variant_names`].
    pub fn family_names(&self) -> Vec<String> {
        let names = BTreeSet::from_iter(Variant::all(self.kind, &self.machine).into_iter().map(Variant::family_name));
        names.into_iter().map(str::to_owned).collect()
    }

    /// The one compute stream of all our provider's sessions. Its order is what makes the reuse of pooled memory safe.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_in(&mut lock(&self.stream))
    }

    /// It is made at first use.
    pub(super) fn stream_in(&self, slot: &mut Option<Stream>) -> Result<Stream> {
        if let Some(stream) = *slot {
            return Ok(stream);
        }
        let mut stream = Stream(0);
        // SAFETY: it only writes `stream`.
        self.library.check(unsafe { (self.library.stream_create)(self.ordinal, &mut stream) })?;
        Ok(*slot.insert(stream))
    }

    /// Pooled, aligned to 256 bytes and never null. Work on [`Self::stream`] may still be using the block.
    pub fn allocate(&self, bytes: usize) -> Result<Pointer> {
        lock(&self.pool).allocate(bytes)
    }

    /// Returns a block to the pool at once; work that is already on [`Self::stream`] may go on using it.
    pub fn free(&self, pointer: Pointer) {
        self.readback.take(pointer);
        lock(&self.pool).free(pointer);
    }

    /// What may still be allocated: within the cap, and without what the driver will take for itself.
    pub fn free_bytes(&self) -> Result<usize> {
        let (free, pool) = (self.uncapped_free_bytes()?, lock(&self.pool));
        let free = free.saturating_sub(pool.ledger.pending(pool.ledger.cap()));
        let MemoryStats { in_use, reserved, .. } = pool.stats();
        Ok(pool.ledger.room().map_or(free, |room| free.min(room + reserved - in_use)))
    }

    /// The driver's, and those that the pool would give back to it.
    pub(super) fn uncapped_free_bytes(&self) -> Result<usize> {
        let (MemoryStats { in_use, reserved, .. }, mut bytes) = (self.stats(), 0);
        // SAFETY: it only writes `bytes`.
        self.library.check(unsafe { (self.library.streams()?.free_bytes)(self.ordinal, &mut bytes) })?;
        Ok(bytes + reserved - in_use)
    }

    /// A stream on which to copy the tensor at `address` to the host. It has waited for the work that writes it.
    pub fn stream_for_reading(&self, address: Pointer) -> Result<Stream> {
        self.readback.take(address).map_or_else(|| self.stream(), Ok)
    }

    /// Gives cached blocks back to the driver.
    pub fn trim(&self) {
        lock(&self.pool).trim();
    }

    /// The smallest `gpu_memory` of the live sessions.
    pub fn cap(&self) -> Option<usize> {
        lock(&self.pool).ledger.cap()
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.pool).stats()
    }

    /// Enqueues a copy; either side may be host memory.
    ///
    /// # Safety
    /// `stream` is a live stream of this device, and both ranges stay valid until it has done the copy.
    pub unsafe fn copy(&self, stream: Stream, to: Pointer, from: Pointer, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.library.check(unsafe { (self.library.copy)(self.queue(stream), to, from, bytes) })
    }

    /// # Safety
    /// `stream` is a live stream of this device.
    pub unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        let wait =
            if self.waits_asleep() { self.library.streams()?.stream_sleep } else { self.library.stream_synchronize };
        // SAFETY: the caller's promise.
        self.library.check(unsafe { wait(self.queue(stream)) })
    }

    fn waits_asleep(&self) -> bool {
        self.kind == Kind::Cuda && offload::is_awaited()
    }

    /// Makes the later work of `follower` wait for all that is on `leader` now.
    ///
    /// # Safety
    /// Both are live streams of this device.
    pub(super) unsafe fn follow(&self, follower: Stream, leader: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.library.check(unsafe { (self.library.streams()?.stream_follow)(self.queue(follower), leader) })
    }

    /// Makes `copies`, and waits if there were any. It waits after a failure too.
    ///
    /// # Safety
    /// As [`Self::copy`], for the length of the call.
    pub unsafe fn copy_and_wait(&self, stream: Stream, copies: &[Transfer]) -> Result<()> {
        let mut copies = copies.iter().filter(|copy| copy.bytes > 0).peekable();
        if copies.peek().is_none() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            // In a copy to memory that is not pinned, the driver spins until the stream's earlier work is done.
            if self.waits_asleep() {
                self.synchronize(stream)?;
            }
            copies
                .try_for_each(|&Transfer { to, from, bytes }| self.copy(stream, to, from, bytes))
                .and(self.synchronize(stream))
        }
    }

    /// Whether the kernel library has more than the quantized operators.
    pub fn runs_decoders(&self) -> bool {
        self.kind == Kind::Cuda
    }

    pub(super) fn queue(&self, stream: Stream) -> Queue {
        Queue { device: self.ordinal, stream }
    }
}
