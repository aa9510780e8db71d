//! What the split layers of one session share: threads, pinned memory for requests, and the ring.

use std::sync::{Arc, Mutex, Weak};

use super::hand_over::Tray;
use super::rates::Rates;
use super::ring::Ring;
use super::worker::{MAILBOX_BYTES, Worker};
use crate::backend::abi;
use crate::cpu::{self, Crew};
use crate::error::Result;
use crate::gpu::pinned::Pinned;
use crate::gpu::plan::scratch::MAX_ROUTES;
use crate::gpu::{Allocation, Device, Pointer, lock};
use crate::problem;
use crate::quant::gpu::Layout;

/// The device's count of hand-overs comes first in its notes, and then the selected tiles.
const TILES_OFFSET: usize = 256;
const NOTES_BYTES: usize = TILES_OFFSET + MAX_ROUTES * size_of::<abi::Tile>();

#[derive(Debug, Clone, Copy)]
pub struct HostSettings {
    pub threads: Option<usize>,
    /// From so many tokens on, experts are copied to the GPU. By default, measured rates decide.
    pub stream_tokens: Option<usize>,
    /// Whether much used experts may change places with others.
    pub cache: bool,
    /// The share of FC2 that the GPU fetches and computes of the host's routes. By default, measured rates decide.
    pub fetch_fc2: Option<f64>,
    /// What a slot of the ring holds, unless one expert's FC1 is larger.
    pub slot_bytes: usize,
}

pub struct Host {
    pub(super) device: &'static Device,
    pub(super) settings: HostSettings,
    pub(super) worker: Worker,
    /// Held while a run is enqueued. It says whether hand-overs have been since the last run that streamed.
    pub(super) turn: Mutex<bool>,
    pub(super) ring: Mutex<Ring>,
    rates: Rates,
    /// The latest, which is the largest.
    tray: Mutex<Weak<Pinned>>,
    notes: Allocation,
}

impl Host {
    pub fn new(device: &'static Device, settings: HostSettings) -> Result<Arc<Self>> {
        let crew = Crew::new(settings.threads.unwrap_or_else(cpu::default_threads))?;
        let mut ring = Ring::new(device, settings.slot_bytes)?;
        let rates = Rates::of_this_machine(device, &crew, &mut ring)?;
        let notes = Allocation::new(device, NOTES_BYTES)?;
        notes.upload(0, &[0; TILES_OFFSET])?;
        Ok(Arc::new(Self {
            device,
            settings,
            // SAFETY: the pages are new, and only hand-overs and collects are given them.
            worker: unsafe { Worker::start(Box::new(Pinned::new(device, MAILBOX_BYTES)?), crew) }?,
            turn: Mutex::default(),
            ring: Mutex::new(ring),
            rates,
            tray: Mutex::default(),
            notes,
        }))
    }

    /// The most that it holds on the GPU.
    pub fn device_bytes(slot_bytes: usize) -> usize {
        Ring::bytes(slot_bytes) + NOTES_BYTES
    }

    /// The most pinned memory that such layers need together, beside their experts.
    pub fn pinned_bytes(problem: &problem::Moe) -> usize {
        Tray::new(problem, usize::MAX).bytes
    }

    pub(super) fn stream_tokens(&self, problem: &problem::Moe, layouts: &[Layout; 2]) -> usize {
        self.settings.stream_tokens.unwrap_or_else(|| self.rates.stream_tokens(problem, expert_bytes(layouts)))
    }

    pub(super) fn fetched_share(&self, problem: &problem::Moe, layouts: &[Layout; 2], host_experts: usize) -> f64 {
        let chance = host_experts as f64 / problem.experts as f64;
        self.settings
            .fetch_fc2
            .unwrap_or_else(|| self.rates.fetched_share(problem.top_k, chance, expert_bytes(layouts)))
    }

    /// Layers share it if they can, since one request is open at a time.
    pub(super) fn tray_memory(&self, bytes: usize) -> Result<Arc<Pinned>> {
        let mut latest = lock(&self.tray);
        if let Some(memory) = latest.upgrade().filter(|memory| memory.bytes() >= bytes) {
            return Ok(memory);
        }
        let memory = Arc::new(Pinned::new(self.device, bytes)?);
        *latest = Arc::downgrade(&memory);
        Ok(memory)
    }

    /// For [`abi::HandOver::hand_overs`].
    pub(super) fn counter(&self) -> Pointer {
        self.notes.pointer()
    }

    /// For [`abi::Select::selected`].
    pub(super) fn selected_tiles(&self) -> Pointer {
        self.notes.pointer().at(TILES_OFFSET)
    }

    /// Waits until the device and the threads have done all that was enqueued. No run may be enqueueing.
    pub(super) fn drain(&self) {
        let device = self.device;
        // A device that has failed does no more, and its next call says why.
        // SAFETY: these streams are the device's.
        let wait = |stream| drop(unsafe { device.synchronize(stream) });
        device.stream().into_iter().chain(device.copy_streams.copier(device)).for_each(wait);
        self.worker.settle();
    }
}

fn expert_bytes(layouts: &[Layout; 2]) -> [f64; 2] {
    layouts.map(|layout| layout.resized(1).bytes() as f64)
}
