//! The CPU's weight layout, which every CPU kernel reads.
//!
//! Channels are cut into panels of [`PANEL`], and experts follow each other. Within a panel the channel varies
//! fastest, so a vector lane is a channel and no kernel sums across lanes. A panel of codes is a series of lines with
//! one 32-bit word per channel, whose depths [`depth_at`] gives.

use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use memmap2::MmapMut;

use super::cpu_host::Shared;
use super::cpu_scales::narrowest;
use super::cpu_writer::Writer;
use super::native::{Code, NativeFormat, NativeZeros, ScaleType};
use super::{Format, Projection};
use crate::error::{Error, Result};
use crate::float::Float;

/// Channels per panel.
pub const PANEL: usize = 16;
/// The depth is padded to a multiple of this, with finite values.
pub const RUN: usize = 32;
/// Bytes per line of codes.
pub const LINE: usize = 4 * PANEL;
/// The bytes of weights that a repacking thread takes at a time.
const BATCH_BYTES: usize = 1 << 20;
/// The fields of a [`Panel`].
pub(super) const PARTS: usize = 5;

/// The depth of the code that starts at `bit` of a word of `line`. The same bits of a word's four bytes are four
/// neighbouring depths, which is the operand order of `vpmaddubsw` and `vpdpbusd`.
#[inline(always)]
pub const fn depth_at(bits: usize, line: usize, bit: usize) -> usize {
    line * 32 / bits + bit % 8 / bits * 4 + bit / 8
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Float(Float),
    Codes(Coding),
}

/// `weight = (code - zero) * scale`, and for E2M1 `weight = doubled value * scale * factor`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Coding {
    pub code: Code,
    /// `None` for one scale per channel.
    pub block: Option<usize>,
    pub scale_type: ScaleType,
    pub zeros: ZeroStorage,
}

impl Coding {
    /// Scales per channel.
    pub fn groups(&self, depth: usize) -> usize {
        self.block.map_or(1, |block| depth.div_ceil(block))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ZeroStorage {
    /// [`Code::midpoint`] throughout.
    Midpoint,
    Bytes,
    Floats(Float),
}

/// What all the panels of a projection have in common.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub storage: Storage,
    /// Panels per expert.
    pub panels: usize,
    pub experts: usize,
    /// The padded depth, in runs.
    pub runs: usize,
    /// A depth shifted right by this is the index of its scale.
    pub group_shift: u32,
}

impl Shape {
    pub fn all_panels(&self) -> usize {
        self.experts * self.panels
    }
}

/// One panel. A part that the weights lack is empty; the others are indexed `[..][channel]`.
#[derive(Debug, Clone, Copy)]
pub struct Panel<'a> {
    /// Lines of codes, or floats of the file's type.
    pub values: &'a [u8],
    /// By group.
    pub scales: &'a [u8],
    /// By group.
    pub zeros: &'a [u8],
    pub bias: &'a [f32],
    /// For FP4, what the scales are multiplied by: half of the global scale, or [`Shared::units`].
    pub factors: &'a [f32],
}

/// The only resident copy of a projection's weights.
#[derive(Debug)]
pub struct Packed {
    pub shape: Shape,
    /// With `g_idx`, the file's depth for each of ours. Activations must be put in the same order.
    pub order: Option<Vec<u32>>,
    /// Bytes per panel of each part, in the order of [`Panel`]'s fields.
    pub(super) sizes: [usize; PARTS],
    /// Where each part begins. Each is one stream over all panels.
    pub(super) starts: [usize; PARTS],
    pub(super) shared: Option<Shared>,
    pub(crate) memory: MmapMut,
}

impl Packed {
    pub fn new(source: &Projection) -> Result<Self> {
        let order = sorted_depths(source)?;
        let native = source.native().filter(|native| match native.code {
            _ if native.shuffled => order.is_some(),
            // Float zero points that are whole read as bytes, which are smaller and faster.
            Code::Int4 | Code::Int8 => matches!(source.format(), Format::Float(_)),
            Code::Int2 | Code::E2m1 => true,
        });
        let (mut storage, runs) = (storage(source, native), source.depth().div_ceil(RUN));
        if let Storage::Codes(coding @ Coding { scale_type: ScaleType::Float(Float::F32), .. }) = &mut storage {
            coding.scale_type = ScaleType::Float(narrowest(source, native.is_some(), coding.groups(source.depth()))?);
        }
        let (depth, bias) = (runs * RUN, usize::from(source.has_bias()) * size_of::<f32>());
        let (channel_bytes, block) = match storage {
            Storage::Float(kind) => ([depth * kind.bytes(), 0, 0, bias, 0], None),
            Storage::Codes(coding @ Coding { code, scale_type, .. }) => {
                let zero = match coding.zeros {
                    ZeroStorage::Midpoint => 0,
                    ZeroStorage::Bytes => 1,
                    ZeroStorage::Floats(kind) => kind.bytes(),
                };
                let (groups, factor) = (coding.groups(depth), usize::from(code == Code::E2m1) * size_of::<f32>());
                ([depth * code.bits() / 8, groups * scale_type.bytes(), groups * zero, bias, factor], coding.block)
            }
        };
        let group_shift = block.unwrap_or(depth.next_power_of_two()).ilog2();
        let shape =
            Shape { storage, panels: source.channels().div_ceil(PANEL), experts: source.experts(), runs, group_shift };
        let (sizes, count) = (channel_bytes.map(|bytes| bytes * PANEL), shape.all_panels());
        let memory = map(sizes.iter().sum::<usize>().saturating_mul(count))?;
        let starts = std::array::from_fn(|part| sizes[..part].iter().sum::<usize>() * count);
        let mut packed = Self { shape, order, sizes, starts, shared: None, memory };
        packed.fill(source, native.is_some())?;
        Ok(packed)
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self.shape.storage, Storage::Codes(_))
    }

    /// Panel `index % panels` of expert `index / panels`.
    #[inline(always)]
    pub fn panel(&self, index: usize) -> Panel<'_> {
        let part = |part: usize| &self.memory[self.starts[part] + index * self.sizes[part]..][..self.sizes[part]];
        let floats = |index| bytemuck::cast_slice(part(index));
        let factors = self.shared.as_ref().map_or_else(|| floats(4), Shared::units);
        Panel { values: part(0), scales: part(1), zeros: part(2), bias: floats(3), factors }
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    fn fill(&mut self, source: &Projection, is_native: bool) -> Result<()> {
        let (shape, sizes, count, order) = (self.shape, self.sizes, self.shape.all_panels(), self.order.as_deref());
        let mut rest = &mut self.memory[..];
        let mut parts = sizes.map(|size| take(&mut rest, size * count));
        let batch = BATCH_BYTES.div_ceil(sizes[0]);
        let batches = Mutex::new((0..count).step_by(batch).map(move |first| {
            let panels = first..count.min(first + batch);
            let parts = std::array::from_fn::<_, PARTS, _>(|part| take(&mut parts[part], sizes[part] * panels.len()));
            (panels, parts)
        }));
        let work = || -> Result<()> {
            let mut writer = Writer::new(source, shape, is_native, order)?;
            while let Some((panels, mut parts)) = batches.lock().ok().and_then(|mut batches| batches.next()) {
                for panel in panels {
                    writer.write(panel, std::array::from_fn(|part| take(&mut parts[part], sizes[part])));
                }
            }
            Ok(())
        };
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(count.div_ceil(batch));
        thread::scope(|scope| {
            // A thread that cannot start, or cannot allocate, leaves its share to the others.
            (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work()
        })
    }
}

/// The file's own format if it is `native`, else the one that `source` reads as.
fn storage(source: &Projection, native: Option<NativeFormat>) -> Storage {
    Storage::Codes(match (native, source.format()) {
        (Some(NativeFormat { code, block, scale_type, .. }), _) => {
            let zeros = source.matrices().map(|matrix| matrix.values.native().map(|values| values.zeros));
            let zeros = match zeros {
                [Some(NativeZeros::Float(zeros)), _] => ZeroStorage::Floats(zeros.kind),
                [Some(NativeZeros::None), Some(NativeZeros::None)] => ZeroStorage::Midpoint,
                _ => ZeroStorage::Bytes,
            };
            Coding { code, block, scale_type, zeros }
        }
        (None, Format::Int(int)) => {
            let zeros = if int.has_zeros { ZeroStorage::Bytes } else { ZeroStorage::Midpoint };
            Coding { code: int.code, block: int.block, scale_type: ScaleType::Float(int.scale_type), zeros }
        }
        (None, Format::Float(kind)) => return Storage::Float(kind),
    })
}

/// The depths sorted by their `g_idx`, if that makes plain blocks of the groups, as it does after act-order.
fn sorted_depths(source: &Projection) -> Result<Option<Vec<u32>>> {
    let (Some(groups), Some(NativeFormat { block: Some(block), .. })) = (source.groups(), source.native()) else {
        return Ok(None);
    };
    let (mut order, mut sizes) = (zeroed(source.depth())?, zeroed::<usize>(source.depth().div_ceil(block))?);
    for (k, group) in groups.iter().enumerate() {
        match order.get_mut(group * block + sizes[group]) {
            Some(place) if sizes[group] < block => *place = k as u32,
            _ => return Ok(None),
        }
        sizes[group] += 1;
    }
    Ok(Some(order))
}

fn take<'a>(bytes: &mut &'a mut [u8], count: usize) -> &'a mut [u8] {
    bytes.split_off_mut(..count).expect("the parts add up to the allocation")
}

/// Zeroed, page-aligned memory.
pub fn map(bytes: usize) -> Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes)
        .map_err(|error| Error::OutOfMemory(format!("cannot allocate {bytes} bytes: {error}")))?;
    // Only a hint: decoding reads each page once per token, so small pages cost a TLB miss each.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// A zeroed buffer, or an error where memory has run out.
pub fn zeroed<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| no_scratch::<T>(count))
}

/// A buffer of the `items`, or an error where memory has run out.
pub fn collected<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(items.len()).map_err(|_| no_scratch::<T>(items.len()))?;
    buffer.extend(items);
    Ok(buffer)
}

fn no_scratch<T>(count: usize) -> Error {
    Error::OutOfMemory(format!("cannot allocate {} bytes of scratch", count.saturating_mul(size_of::<T>())))
}
