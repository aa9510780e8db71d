//! Copies groups of the host's experts to the device, ahead of the GEMMs that read them.
//!
//! A copy waits only for its slot to be free. Since the host enqueues far ahead of the device, the bus is busy with the
//! next layer's experts while this layer's GEMMs, and then attention, run.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Function;
use crate::backend::{abi, type_code};
use crate::error::Result;
use crate::gpu::plan::scratch::chunks;
use crate::gpu::{Allocation, Device, Pointer, Stream, int, lock, weights};
use crate::quant::Format;
use crate::quant::gpu::{Layout, SECTION_ALIGNMENT, STRIP, Section};

/// Those that copies land in. One more, which comes first, holds a group's values in the GEMMs' order.
const SLOTS: usize = 3;
const SECTIONS: [Section; 5] =
    [Section::Values, Section::Scales, Section::Zeros, Section::Multipliers, Section::Biases];

/// A device's streams for rings. The first copies, and each of the others marks when a slot is free.
#[derive(Default)]
pub struct CopyStreams(Mutex<[Option<Stream>; 1 + SLOTS]>);

impl CopyStreams {
    pub(super) fn copier(&self, device: &Device) -> Result<Stream> {
        device.stream_in(&mut lock(&self.0)[0])
    }

    fn marker(&self, device: &Device, slot: usize) -> Result<Stream> {
        device.stream_in(&mut lock(&self.0)[1 + slot])
    }

    /// Makes later copies wait for what is now on `own`, the device's own stream.
    pub(super) fn wait_for(&self, device: &Device, own: Stream) -> Result<()> {
        // SAFETY: both are the device's.
        unsafe { device.follow(self.copier(device)?, own) }
    }
}

pub struct Ring {
    device: &'static Device,
    memory: Option<Arc<Allocation>>,
    slot_bytes: usize,
    next_slot: usize,
    arrange: Function<abi::Arrange>,
}

impl Ring {
    /// Its memory is taken when it is first needed.
    pub fn new(device: &'static Device, slot_bytes: usize) -> Result<Self> {
        // SAFETY: that is the function's structure.
        let arrange = unsafe { Function::named(device, "arrange") }?;
        Ok(Self { device, memory: None, slot_bytes: padded(slot_bytes), next_slot: 0, arrange })
    }

    pub fn bytes(slot_bytes: usize) -> usize {
        (SLOTS + 1) * padded(slot_bytes)
    }

    /// Makes sure that a slot holds so many experts of `layout`.
    pub fn admit(&mut self, layout: &Layout, experts: usize) -> Result<()> {
        if layout.resized(experts).bytes() > self.slot_bytes {
            self.slot_bytes = layout.resized(experts).bytes();
            self.memory = None;
        }
        self.memory().map(drop)
    }

    /// The first slot and its size. No copy lands there, so launches on the device's stream may use it between streams.
    pub fn spare_slot(&mut self) -> Result<(Arc<Allocation>, usize)> {
        Ok((self.memory()?, self.slot_bytes))
    }

    fn memory(&mut self) -> Result<Arc<Allocation>> {
        let memory = match self.memory.take() {
            Some(memory) => memory,
            None => Allocation::new(self.device, (SLOTS + 1) * self.slot_bytes)?.into(),
        };
        Ok(Arc::clone(self.memory.insert(memory)))
    }

    /// For each group of the matrix at `from`, calls `multiply` with its places and its weights on the device.
    ///
    /// # Safety
    /// `stream` is the device's. `from` is pinned, and has a `layout` of which one expert was admitted. `multiply` enqueues on `stream`.
    pub unsafe fn stream(
        &mut self,
        stream: Stream,
        (layout, from): (&Layout, Pointer),
        multiply: impl Fn(Range<usize>, abi::Weights) -> Result<()>,
    ) -> Result<()> {
        let (device, start) = (self.device, self.memory()?.pointer());
        let copier = device.copy_streams.copier(device)?;
        for places in chunks(layout.experts, fitting(layout, self.slot_bytes)) {
            let (slot, part) = (self.next_slot, layout.part(places.clone()));
            self.next_slot = (slot + 1) % SLOTS;
            let [landing, arranged] = [1 + slot, 0].map(|slot| start.at(slot * self.slot_bytes));
            let marker = device.copy_streams.marker(device, slot)?;
            // SAFETY: the caller's promise, and the part fits a slot.
            unsafe {
                device.follow(copier, marker)?;
                for section in SECTIONS {
                    let Some((to, first)) = part.offset(section).zip(layout.offset(section)) else { continue };
                    let each = layout.expert_bytes(section);
                    device.copy(copier, landing.at(to), from.at(first + places.start * each), places.len() * each)?;
                }
                device.follow(stream, copier)?;
                self.arrange.launch(stream, &arrangement(&part, landing, arranged))?;
                multiply(places, abi::Weights { values: arranged, ..weights::view(&part, landing) })?;
                device.follow(marker, stream)?;
            }
        }
        Ok(())
    }
}

/// With room to align each section.
fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(SECTION_ALIGNMENT) + SECTIONS.len() * SECTION_ALIGNMENT
}

/// How many experts go into `bytes`, and at least one.
fn fitting(layout: &Layout, bytes: usize) -> usize {
    let most = (bytes / SECTIONS.map(|section| layout.expert_bytes(section)).iter().sum::<usize>()).min(layout.experts);
    (2..=most).rfind(|&experts| layout.part(0..experts).bytes() <= bytes).unwrap_or(1)
}

fn arrangement(layout: &Layout, from: Pointer, to: Pointer) -> abi::Arrange {
    abi::Arrange {
        from,
        to,
        strips: int(layout.experts * layout.channels / STRIP),
        depth: int(layout.depth),
        bits: if let Format::Int(format) = layout.format { int(format.code.bits()) } else { 16 },
        is_fp4: layout.is_fp4.into(),
        type_: type_code(layout.element),
    }
}
