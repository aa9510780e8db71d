//! A projection in the layout that all kernels of a GPU read; `nibble_kernels.h` defines it.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use super::gpu_prescale::can_prescale;
use super::gpu_strip::Packer;
use super::{Code, Format, IntFormat, Projection};
use crate::error::{Error, Result};
use crate::float::Float;

/// Channels that are stored together.
pub const STRIP: usize = 16;
/// The depth is padded to a multiple of this.
pub const ATOM: usize = 64;
/// Puts every depth in group 0.
const PER_CHANNEL_SHIFT: u32 = 30;
pub const SECTION_ALIGNMENT: usize = 256;
/// What one thread packs before it hands the bytes over, which bounds the host memory that a load needs.
const PIECE_BYTES: usize = 4 << 20;
/// More threads than this only queue for the bus.
const MAX_THREADS: usize = 16;

/// The arrays of a projection, in the order in which they lie in its one allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Values,
    Scales,
    Zeros,
    Multipliers,
    Biases,
}

pub(super) const SECTIONS: usize = 5;

/// The order of a strip's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrangement {
    /// CUDA's.
    Fragments,
    /// Intel's. With a gate, gates and ups take turns by whole strips.
    Lines { gated: bool },
    /// The CPU's, for CUDA's experts in the host's memory; see `nibble_host.h`.
    Panels,
}

impl Arrangement {
    fn channel_multiple(self) -> usize {
        if matches!(self, Self::Lines { .. }) { 4 * STRIP } else { STRIP }
    }

    /// The projection's channel that is stored as channel `index`.
    pub(super) fn source(self, index: usize) -> usize {
        match self {
            Self::Lines { gated: true } => index / (2 * STRIP) * 2 * STRIP + index % STRIP * 2 + index / STRIP % 2,
            _ => index,
        }
    }

    /// Where the scale and zero point of a strip's channel `slot` lie in their group.
    pub(super) fn group_slot(self, slot: usize) -> usize {
        if matches!(self, Self::Lines { .. }) { slot % 8 * 2 + slot / 8 } else { slot }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub arrangement: Arrangement,
    pub format: Format,
    /// Whether the codes, which `format` then calls 4-bit integers, are E2M1. Only CUDA has kernels for them.
    pub is_fp4: bool,
    /// The kernels' 16-bit type.
    pub element: Float,
    /// The projection's expert that is stored first.
    pub(super) first_expert: usize,
    pub experts: usize,
    /// Padded.
    pub channels: usize,
    /// Padded.
    pub depth: usize,
    pub group_shift: u32,
    pub groups: usize,
    pub prescaled: bool,
    /// Goes into the multipliers and the biases.
    pub factor: f32,
    pub(super) strip_bytes: [usize; SECTIONS],
}

/// Which of the optional arrays turned out to change the result.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Needs {
    pub multipliers: bool,
    pub biases: bool,
}

impl Layout {
    pub fn new(projection: &Projection, element: Float, arrangement: Arrangement) -> Self {
        let mut layout = Self::of_shapes(projection, element, arrangement);
        layout.prescaled = layout.is_fp4 || arrangement == Arrangement::Fragments && can_prescale(projection);
        layout
    }

    /// The same with no prescaled integers, which takes no look at the weights.
    pub fn of_shapes(projection: &Projection, element: Float, arrangement: Arrangement) -> Self {
        let is_fp4 = !matches!(arrangement, Arrangement::Lines { .. }) && projection.is_fp4();
        let format = match projection.format() {
            Format::Int(widened) if is_fp4 => Format::Int(IntFormat { code: Code::Int4, ..widened }),
            format => format,
        };
        let depth = projection.depth().next_multiple_of(ATOM);
        let block = match format {
            Format::Int(int) => int.block,
            Format::Float(_) => None,
        };
        let group_shift = block.map_or(PER_CHANNEL_SHIFT, |block| block.ilog2().min(PER_CHANNEL_SHIFT));
        let groups = ((depth - 1) >> group_shift) + 1;
        let [values, scales, zeros] = match format {
            Format::Int(int) => [depth * int.code.bits() / 8, groups * 2, groups * usize::from(int.has_zeros)],
            Format::Float(_) => [depth * 2, 0, 0],
        };
        // Multipliers always get room: whether any is needed shows only once every scale has been read.
        let channel_bytes = [values, scales, zeros, 4, 4 * usize::from(projection.has_bias())];
        Self {
            arrangement,
            format,
            is_fp4,
            element,
            first_expert: 0,
            experts: projection.experts(),
            channels: projection.channels().next_multiple_of(arrangement.channel_multiple()),
            depth,
            group_shift,
            groups,
            prescaled: is_fp4,
            factor: 1.0,
            strip_bytes: channel_bytes.map(|bytes| bytes * STRIP),
        }
    }

    /// Only some of its experts, in an allocation of their own.
    #[must_use]
    pub fn part(&self, experts: Range<usize>) -> Self {
        assert!(experts.end <= self.experts);
        Self { first_expert: self.first_expert + experts.start, experts: experts.len(), ..*self }
    }

    /// The layout of room for any number of such experts.
    #[must_use]
    pub fn resized(&self, experts: usize) -> Self {
        Self { experts, ..*self }
    }

    /// CUDA's layout, with each strip's values in the CPU's order.
    #[must_use]
    pub fn on_host(&self) -> Self {
        assert!(!matches!(self.arrangement, Arrangement::Lines { .. }));
        Self { arrangement: Arrangement::Panels, ..*self }
    }

    /// What one expert takes of a section.
    pub fn expert_bytes(&self, section: Section) -> usize {
        self.strip_bytes[section as usize] * (self.channels / STRIP)
    }

    /// The size of the allocation.
    pub fn bytes(&self) -> usize {
        self.bytes_before(SECTIONS)
    }

    /// Where a section starts, if these weights have it.
    pub fn offset(&self, section: Section) -> Option<usize> {
        (self.strip_bytes[section as usize] > 0).then(|| self.bytes_before(section as usize))
    }

    fn bytes_before(&self, section: usize) -> usize {
        let size = |strip_bytes: &usize| (strip_bytes * self.strips()).next_multiple_of(SECTION_ALIGNMENT);
        self.strip_bytes[..section].iter().map(size).sum()
    }

    /// Of all experts together.
    fn strips(&self) -> usize {
        self.experts * self.channels / STRIP
    }

    /// Converts `projection` on several threads, and gives `write` each piece with its offset in the allocation.
    pub fn pack(&self, projection: &Projection, write: &(dyn Fn(usize, &[u8]) -> Result<()> + Sync)) -> Result<Needs> {
        self.pack_in_pieces(projection, PIECE_BYTES, write)
    }

    pub(super) fn pack_in_pieces(
        &self,
        projection: &Projection,
        piece_bytes: usize,
        write: &(dyn Fn(usize, &[u8]) -> Result<()> + Sync),
    ) -> Result<Needs> {
        let strips = self.strips();
        let piece_strips = (piece_bytes / self.strip_bytes[Section::Values as usize]).min(strips).max(1);
        let next = AtomicUsize::new(0);
        let take_piece = || {
            let first = next.fetch_add(piece_strips, Relaxed);
            (first < strips).then(|| first..strips.min(first + piece_strips))
        };
        let work = || {
            let mut packer = Packer::new(self, projection, piece_strips)?;
            while let Some(piece) = take_piece() {
                self.write_piece(&mut packer, piece, write).inspect_err(|_| next.store(strips, Relaxed))?;
            }
            Ok(packer.needs())
        };
        on_threads(strips.div_ceil(piece_strips), &work)
    }

    fn write_piece(
        &self,
        packer: &mut Packer,
        strips: Range<usize>,
        write: &dyn Fn(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        for (section, bytes) in packer.pack(strips.clone()).into_iter().enumerate() {
            if !bytes.is_empty() {
                write(self.bytes_before(section) + strips.start * self.strip_bytes[section], bytes)?;
            }
        }
        Ok(())
    }
}

/// Runs `work` on this thread and on as many others, up to `wanted` in all, as can be started.
fn on_threads(wanted: usize, work: &(dyn Fn() -> Result<Needs> + Sync)) -> Result<Needs> {
    let threads = wanted.min(MAX_THREADS).min(thread::available_parallelism().map_or(1, NonZero::get));
    thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        others.into_iter().try_fold(work()?, |all, other| {
            let one = other.join().map_err(|_| Error::Runtime("repacking weights for the GPU panicked".into()))??;
            Ok(Needs { multipliers: all.multipliers || one.multipliers, biases: all.biases || one.biases })
        })
    })
}
