//! Experts in the host's memory, which both devices read: a GPU's [`Layout`] in the CPU's order is a [`Packed`].

use std::sync::{Mutex, PoisonError};

use super::cpu::{Coding, PANEL, Packed, RUN, Shape, Storage, ZeroStorage, collected, map};
use super::gpu::{Arrangement, Layout, Section};
use super::native::{Code, ScaleType};
use super::{Format, Projection, gpu_fp4};
use crate::error::Result;

/// A multiple of every system's page.
pub const PAGE: usize = 64 << 10;
/// What a repacking thread locks at a time: a huge page.
const CHUNK: usize = 2 << 20;

/// What such weights have beyond the CPU's own.
#[derive(Debug)]
pub struct Shared {
    /// Where the multipliers begin.
    multipliers: usize,
    fp4_units: Option<[f32; PANEL]>,
}

impl Shared {
    /// For FP4, what undoes the prescaling. Half of it would be subnormal, and so slow.
    #[inline(always)]
    pub fn units(&self) -> &[f32] {
        self.fp4_units.as_ref().map_or(&[], |units| units)
    }
}

impl Packed {
    /// Packs the experts of `source` that the `layout` holds.
    pub fn shared(layout: &Layout, source: &Projection) -> Result<Self> {
        let mut packed = Self::blank(layout)?;
        let chunks = collected(packed.memory.chunks_mut(CHUNK).map(Mutex::new))?;
        layout.pack(source, &|mut offset, mut bytes| {
            while let Some(part) = bytes.split_off(..bytes.len().min(CHUNK - offset % CHUNK)).filter(|p| !p.is_empty())
            {
                let mut chunk = chunks[offset / CHUNK].lock().unwrap_or_else(PoisonError::into_inner);
                chunk[offset % CHUNK..][..part.len()].copy_from_slice(part);
                offset += part.len();
            }
            Ok(())
        })?;
        Ok(packed)
    }

    /// Whole pages of zeros, with room for the `layout`.
    pub fn blank(layout: &Layout) -> Result<Self> {
        assert_eq!(layout.arrangement, Arrangement::Panels);
        assert_eq!(layout.prescaled, layout.is_fp4, "the CPU reads no prescaled integers");
        let storage = match layout.format {
            Format::Float(_) => Storage::Float(layout.element),
            Format::Int(int) => Storage::Codes(Coding {
                code: if layout.is_fp4 { Code::E2m1 } else { int.code },
                block: int.block,
                scale_type: ScaleType::Float(layout.element),
                zeros: if int.has_zeros { ZeroStorage::Bytes } else { ZeroStorage::Midpoint },
            }),
        };
        let (panels, runs) = (layout.channels / PANEL, layout.depth / RUN);
        let start = |section| layout.offset(section).unwrap_or(0);
        let parts = [Some(Section::Values), Some(Section::Scales), Some(Section::Zeros), Some(Section::Biases), None];
        let fp4_units = layout.is_fp4.then(|| [2f64.powi(gpu_fp4::unit(layout.element)) as f32; PANEL]);
        Ok(Self {
            shape: Shape { storage, panels, experts: layout.experts, runs, group_shift: layout.group_shift },
            order: None,
            sizes: parts.map(|part| part.map_or(0, |section| layout.strip_bytes[section as usize])),
            starts: parts.map(|part| part.map_or(0, start)),
            shared: Some(Shared { multipliers: start(Section::Multipliers), fp4_units }),
            memory: map(layout.bytes().max(1).next_multiple_of(PAGE))?,
        })
    }

    /// What the sums of a panel are multiplied by, if anything. FP4's are halved, since the kernels double its values.
    #[inline]
    pub fn multipliers(&self, panel: usize) -> Option<[f32; PANEL]> {
        let Shared { multipliers, fp4_units } = self.shared.as_ref()?;
        let stored = bytemuck::cast::<[u8; 4 * PANEL], [f32; PANEL]>(self.memory[*multipliers..].as_chunks().0[panel]);
        Some(if fp4_units.is_some() { stored.map(|multiplier| multiplier * 0.5) } else { stored })
    }
}
