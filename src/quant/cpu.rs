//! The CPU's weight layout, which every CPU kernel reads, and the repack into it.
//!
//! Channels are cut into panels of [`PANEL`], and experts follow each other. Within a panel the channel varies
//! fastest, so a vector lane is a channel and no kernel sums across lanes. A panel of codes is a series of 64-byte
//! lines with one 32-bit word per channel. Byte `b` of a word holds depth `b` of the line; with four bits, its
//! high half holds depth `b + 4`. That is the operand order of `vpmaddubsw`, `vpdpbusd` and AMX tiles.

use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use half::{bf16, f16};
use memmap2::MmapMut;

use super::{Bits, Channel, FloatBuffer, Format, IntFormat, Projection};
use crate::error::{Error, Result};
use crate::float::Float;

/// Channels per panel.
pub const PANEL: usize = 16;
/// The depth is padded to a multiple of this, with finite values.
pub const RUN: usize = 32;
/// The bytes of weights that a repacking thread takes at a time.
const BATCH_BYTES: usize = 1 << 20;

/// What all the panels of a projection have in common.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub format: Format,
    /// Panels per expert.
    pub panels: usize,
    pub experts: usize,
    /// The padded depth, in runs.
    pub runs: usize,
    /// A depth shifted right by this is the index of its scale.
    pub group_shift: u32,
}

/// One panel. A part that the weights lack is empty; the others are indexed `[..][channel]`.
#[derive(Debug, Clone, Copy)]
pub struct Panel<'a> {
    /// Lines of codes, or floats of the file's type.
    pub values: &'a [u8],
    /// Floats of the file's type, by group.
    pub scales: &'a [u8],
    /// A byte each, by group.
    pub zeros: &'a [u8],
    pub bias: &'a [f32],
}

/// The only resident copy of a projection's weights.
#[derive(Debug)]
pub struct Packed {
    pub shape: Shape,
    /// Bytes per panel of each part, in the order of [`Panel`]'s fields.
    sizes: [usize; 4],
    /// Where each part begins. Each is one stream over all panels.
    starts: [usize; 4],
    memory: MmapMut,
}

impl Packed {
    pub fn new(source: &Projection) -> Result<Self> {
        let (format, runs) = (source.format(), source.depth().div_ceil(RUN));
        let depth = runs * RUN;
        let bias = if source.has_bias() { size_of::<f32>() } else { 0 };
        let (channel_bytes, group) = match format {
            Format::Float(kind) => ([depth * kind.bytes(), 0, 0, bias], None),
            Format::Int(int) => {
                let groups = int.groups(depth);
                let zeros = if int.has_zeros { groups } else { 0 };
                ([depth * int.bits.count() / 8, groups * int.scale_type.bytes(), zeros, bias], int.block)
            }
        };
        let group_shift = group.unwrap_or(depth.next_power_of_two()).ilog2();
        let shape =
            Shape { format, panels: source.channels().div_ceil(PANEL), experts: source.experts(), runs, group_shift };
        let (sizes, count) = (channel_bytes.map(|bytes| bytes * PANEL), shape.panels * shape.experts);
        let memory = map(sizes.iter().sum::<usize>().saturating_mul(count))?;
        let starts = std::array::from_fn(|part| sizes[..part].iter().sum::<usize>() * count);
        let mut packed = Self { shape, sizes, starts, memory };
        packed.fill(source, count)?;
        Ok(packed)
    }

    /// Panel `index % panels` of expert `index / panels`.
    #[inline]
    pub fn panel(&self, index: usize) -> Panel<'_> {
        let part = |part: usize| &self.memory[self.starts[part] + index * self.sizes[part]..][..self.sizes[part]];
        Panel { values: part(0), scales: part(1), zeros: part(2), bias: bytemuck::cast_slice(part(3)) }
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    fn fill(&mut self, source: &Projection, count: usize) -> Result<()> {
        let (shape, sizes) = (self.shape, self.sizes);
        let mut rest = &mut self.memory[..];
        let mut parts = sizes.map(|size| take(&mut rest, size * count));
        let batch = BATCH_BYTES.div_ceil(sizes[0]);
        let batches = Mutex::new((0..count).step_by(batch).map(move |first| {
            let panels = first..count.min(first + batch);
            let parts = std::array::from_fn::<_, 4, _>(|part| take(&mut parts[part], sizes[part] * panels.len()));
            (panels, parts)
        }));
        let work = || -> Result<()> {
            let mut writer = Writer::new(source, shape)?;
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

fn take<'a>(bytes: &mut &'a mut [u8], count: usize) -> &'a mut [u8] {
    bytes.split_off_mut(..count).expect("the parts add up to the allocation")
}

/// Zeroed, page-aligned memory.
fn map(bytes: usize) -> Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes)
        .map_err(|error| Error::OutOfMemory(format!("cannot allocate {bytes} bytes for weights: {error}")))?;
    // Only a hint: decoding reads each page once per token, so small pages cost a TLB miss each.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// One repacking thread's buffers.
struct Writer<'a> {
    source: &'a Projection<'a>,
    shape: Shape,
    floats: FloatBuffer,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Vec<u8>,
}

impl<'a> Writer<'a> {
    fn new(source: &'a Projection<'a>, shape: Shape) -> Result<Self> {
        let (groups, code_bytes) = match shape.format {
            Format::Int(int) => (int.groups(source.depth()), source.depth()),
            Format::Float(_) => (0, 0),
        };
        let floats = FloatBuffer::new(source)?;
        Ok(Self { source, shape, floats, codes: zeroed(code_bytes)?, scales: zeroed(groups)?, zeros: zeroed(groups)? })
    }

    fn write(&mut self, panel: usize, [values, scales, zeros, bias]: [&mut [u8]; 4]) {
        let (expert, first) = (panel / self.shape.panels, panel % self.shape.panels * PANEL);
        for lane in 0..PANEL.min(self.source.channels() - first) {
            let channel = self.source.channel(expert, first + lane);
            match self.shape.format {
                Format::Float(Float::F32) => {
                    scatter(values, lane, channel.floats(&mut self.floats).bytes.as_chunks::<4>().0, |v| v)
                }
                Format::Float(_) => {
                    scatter(values, lane, channel.floats(&mut self.floats).bytes.as_chunks::<2>().0, |v| v)
                }
                Format::Int(int) => {
                    write_codes(values, lane, channel.codes(&mut self.codes), int.bits);
                    self.write_groups(scales, zeros, lane, &channel, int);
                }
            }
            scatter(bias, lane, &[channel.bias()], f32::to_ne_bytes);
        }
    }

    fn write_groups(&mut self, scales: &mut [u8], zeros: &mut [u8], lane: usize, channel: &Channel, int: IntFormat) {
        channel.read_scales(&mut self.scales);
        match int.scale_type {
            Float::F32 => scatter(scales, lane, &self.scales, f32::to_le_bytes),
            Float::F16 => scatter(scales, lane, &self.scales, |scale| f16::from_f32(scale).to_le_bytes()),
            Float::Bf16 => scatter(scales, lane, &self.scales, |scale| bf16::from_f32(scale).to_le_bytes()),
        }
        if int.has_zeros {
            channel.read_zeros(&mut self.zeros);
            scatter(zeros, lane, &self.zeros, |zero| [zero]);
        }
    }
}

fn write_codes(values: &mut [u8], lane: usize, codes: &[u8], bits: Bits) {
    let (words, tail) = codes.as_chunks();
    let last = std::array::from_fn(|byte| tail.get(byte).copied().unwrap_or(0));
    let mut write = |line: usize, words: &[[u8; 4]]| match (values.get_mut(line * 4 * PANEL..), bits) {
        (Some(lines), Bits::Four) => scatter(lines, lane, words, interleave_halves),
        (Some(lines), Bits::Eight) => scatter(lines, lane, words, |word| word),
        (None, _) => {}
    };
    write(0, words);
    write(words.len(), &[last]);
}

/// Reorders eight 4-bit codes from 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7.
fn interleave_halves(word: [u8; 4]) -> [u8; 4] {
    let swap = |word: u32, mask: u32, shift: u32| {
        let difference = (word ^ word >> shift) & mask;
        word ^ difference ^ difference << shift
    };
    swap(swap(u32::from_le_bytes(word), 0x0000_ff00, 8), 0x00f0_00f0, 4).to_le_bytes()
}

/// Writes one channel's `items` down its lane, as far as `part` reaches.
fn scatter<T: Copy, const N: usize>(part: &mut [u8], lane: usize, items: &[T], encode: impl Fn(T) -> [u8; N]) {
    for (line, &item) in part.as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0.iter_mut().zip(items) {
        line[lane] = encode(item);
    }
}

/// A zeroed buffer, or an error where memory has run out.
pub fn zeroed<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| {
        Error::OutOfMemory(format!("cannot allocate {} bytes of scratch", count.saturating_mul(size_of::<T>())))
    })
}
