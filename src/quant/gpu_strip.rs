//! Converts strips of channels to the GPU layout: padding, scales in the kernels' type, and multipliers.

use std::ops::Range;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::cpu_writer::{scatter, write_codes};
use super::gpu::{Arrangement, Layout, Needs, SECTIONS, STRIP};
use super::gpu_fragments::write_pair;
use super::gpu_lines::write_channel;
use super::gpu_prescale::{integer_unit, prescale};
use super::{Channel, Code, FloatBuffer, Format, IntFormat, Projection, gpu_fp4, zeroed};
use crate::error::Result;
use crate::float::Float;

/// One thread's buffers for a piece of the layout.
pub struct Packer<'a> {
    sections: [Vec<u8>; SECTIONS],
    rows: Rows<'a>,
}

/// The buffers in which channels are made ready.
struct Rows<'a> {
    layout: &'a Layout,
    projection: &'a Projection<'a>,
    needs: Needs,
    widened: FloatBuffer,
    /// A channel's scales, or its unquantized weights.
    floats: Vec<f32>,
    narrowed: Vec<u16>,
    zeros: Vec<u8>,
    unshuffled: Vec<u8>,
    /// The padded FP4 codes of a strip's channels, if they were read all at once.
    transposed: Vec<u8>,
    /// The padded values of an even channel and of the one after it.
    codes: [Vec<u8>; 2],
}

impl<'a> Packer<'a> {
    pub fn new(layout: &'a Layout, projection: &'a Projection<'a>, max_strips: usize) -> Result<Self> {
        let mut sections: [Vec<u8>; SECTIONS] = Default::default();
        for (section, strip_bytes) in sections.iter_mut().zip(layout.strip_bytes) {
            *section = zeroed(strip_bytes * max_strips)?;
        }
        let (floats, code_bytes) = match layout.format {
            Format::Int(int) => (layout.groups, layout.depth * int.code.bits() / 8),
            Format::Float(_) => (layout.depth, layout.depth * 2),
        };
        let rows = Rows {
            layout,
            projection,
            needs: Needs::default(),
            widened: FloatBuffer::new(projection)?,
            floats: zeroed(floats)?,
            narrowed: zeroed(floats)?,
            zeros: zeroed(layout.groups)?,
            unshuffled: zeroed(code_bytes)?,
            transposed: zeroed(if layout.is_fp4 { STRIP * code_bytes } else { 0 })?,
            codes: [zeroed(code_bytes)?, zeroed(code_bytes)?],
        };
        Ok(Self { sections, rows })
    }

    /// Over all that was packed so far.
    pub fn needs(&self) -> Needs {
        self.rows.needs
    }

    /// Each section's bytes for `strips`, which are numbered through all experts.
    pub fn pack(&mut self, strips: Range<usize>) -> [&[u8]; SECTIONS] {
        let sizes = self.rows.layout.strip_bytes;
        for (index, strip) in strips.clone().enumerate() {
            let mut sizes = sizes.iter();
            let sections = self.sections.each_mut().map(|section| {
                let size = sizes.next().copied().unwrap_or_default();
                &mut section[index * size..][..size]
            });
            self.rows.pack_strip(strip, sections);
        }
        std::array::from_fn(|section| &self.sections[section][..strips.len() * sizes[section]])
    }
}

impl Rows<'_> {
    fn pack_strip(&mut self, strip: usize, [values, scales, zeros, multipliers, biases]: [&mut [u8]; SECTIONS]) {
        let (layout, projection) = (self.layout, self.projection);
        let (expert, first) = (layout.first_expert + strip * STRIP / layout.channels, strip * STRIP % layout.channels);
        let is_transposed = layout.is_fp4 && self.transpose_fp4(expert, first);
        for slot in 0..STRIP {
            let source = layout.arrangement.source(first + slot);
            let channel = (source < projection.channels()).then(|| projection.channel(expert, source));
            let multiplier = match layout.format {
                Format::Float(_) => self.pack_floats(channel, slot),
                Format::Int(_) if layout.is_fp4 => self.pack_fp4(channel, slot, scales, is_transposed),
                Format::Int(int) => {
                    self.pack_zeros(int, channel, slot, zeros);
                    self.pack_codes(int.code, channel, slot);
                    self.pack_scales(int, channel, slot, scales)
                }
            } * layout.factor;
            self.arrange(slot, values);
            multipliers.as_chunks_mut().0[slot] = multiplier.to_le_bytes();
            self.needs.multipliers |= multiplier != 1.0;
            if let Some(bytes) = biases.as_chunks_mut().0.get_mut(slot) {
                let bias = channel.map_or(0.0, |channel| channel.bias() * layout.factor);
                *bytes = bias.to_le_bytes();
                self.needs.biases |= bias != 0.0;
            }
        }
        if layout.is_fp4 && layout.arrangement == Arrangement::Fragments {
            gpu_fp4::spread(values, layout.element);
        }
    }

    /// Moves the values of channel `slot` from `codes` to their places in the strip.
    fn arrange(&self, slot: usize, strip: &mut [u8]) {
        let row = &self.codes[slot % 2];
        let code = if let Format::Int(int) = self.layout.format { Some(int.code) } else { None };
        match (self.layout.arrangement, code) {
            (Arrangement::Lines { .. }, _) => write_channel(code, row, slot, strip),
            (Arrangement::Panels, None) => scatter(strip, slot, row.as_chunks::<2>().0, |weight| weight),
            (Arrangement::Panels, Some(code)) => write_codes(strip, slot, row, code),
            (Arrangement::Fragments, None) => strip[slot * row.len()..][..row.len()].copy_from_slice(row),
            (Arrangement::Fragments, Some(code)) if slot % 2 == 1 => {
                write_pair(code, &self.codes[0], row, slot / 2, strip)
            }
            (Arrangement::Fragments, Some(_)) => {}
        }
    }

    /// Returns the channel's multiplier. `None` is a channel of padding, here and below.
    fn pack_floats(&mut self, channel: Option<Channel>, slot: usize) -> f32 {
        let Some(weights) = channel.map(|channel| channel.floats(&mut self.widened)) else {
            self.codes[slot % 2].fill(0);
            return 1.0;
        };
        if weights.kind == self.layout.element {
            let (real, padding) = self.codes[slot % 2].split_at_mut(weights.bytes.len());
            real.copy_from_slice(weights.bytes);
            padding.fill(0);
            return 1.0;
        }
        weights.read(0, &mut self.floats[..self.projection.depth()]);
        let source = weights.kind;
        let multiplier = self.bring_into_range(source, 1);
        self.narrow();
        for (bytes, weight) in self.codes[slot % 2].as_chunks_mut().0.iter_mut().zip(&self.narrowed) {
            *bytes = weight.to_le_bytes();
        }
        multiplier
    }

    /// Says whether it could. Reading such a file a channel at a time takes several times as long.
    fn transpose_fp4(&mut self, expert: usize, first: usize) -> bool {
        if first + STRIP > self.projection.channels() {
            return false;
        }
        let [first, last] =
            [first, first + STRIP - 1].map(|index| self.projection.channel(expert, index).native().code_run());
        let lies_across = gpu_fp4::lies_across(&first, &last);
        if lies_across {
            gpu_fp4::transpose(&first, self.projection.depth(), &mut self.transposed);
        }
        lies_across
    }

    /// Returns the channel's multiplier. It takes the global scale, which leaves every weight exact.
    fn pack_fp4(&mut self, channel: Option<Channel>, slot: usize, scales: &mut [u8], is_transposed: bool) -> f32 {
        let (codes, depth, element) = (&mut self.codes[slot % 2], self.projection.depth(), self.layout.element);
        codes.fill(0);
        self.floats.fill(0.0);
        let multiplier = channel.map_or(1.0, |channel| {
            let (channel, bytes) = (channel.native(), depth.div_ceil(2));
            let row = if is_transposed {
                &self.transposed[slot * codes.len()..]
            } else {
                channel.codes(&mut self.unshuffled)
            };
            codes[..bytes].copy_from_slice(&row[..bytes]);
            codes[bytes - 1] &= if depth % 2 == 1 { 15 } else { u8::MAX };
            channel.read_used_scales(&mut self.floats[..channel.groups()]);
            prescale(&mut self.floats, element, gpu_fp4::unit(element)) * f64::from(channel.global_scale())
        });
        self.store_scales(slot, scales);
        multiplier as f32
    }

    fn pack_zeros(&mut self, int: IntFormat, channel: Option<Channel>, slot: usize, out: &mut [u8]) {
        self.zeros.fill(int.code.midpoint());
        if let Some(channel) = channel {
            channel.read_zeros(&mut self.zeros[..int.groups(self.projection.depth())]);
        }
        for (group, zero) in out.as_chunks_mut::<STRIP>().0.iter_mut().zip(&self.zeros) {
            group[self.layout.arrangement.group_slot(slot)] = *zero;
        }
    }

    /// Follows `pack_zeros`, because padding holds its group's zero point.
    fn pack_codes(&mut self, code: Code, channel: Option<Channel>, slot: usize) {
        let codes = &mut self.codes[slot % 2];
        let mut depth = 0;
        if let Some(channel) = channel {
            depth = self.projection.depth();
            let bytes = (depth * code.bits()).div_ceil(8);
            codes[..bytes].copy_from_slice(&channel.codes(&mut self.unshuffled)[..bytes]);
        }
        for k in depth..self.layout.depth {
            let zero = self.zeros[k >> self.layout.group_shift];
            match code {
                Code::Int8 => codes[k] = zero,
                _ if k % 2 == 0 => codes[k / 2] = zero,
                _ => codes[k / 2] = codes[k / 2] & 15 | zero << 4,
            }
        }
    }

    /// Returns the channel's multiplier.
    fn pack_scales(&mut self, int: IntFormat, channel: Option<Channel>, slot: usize, out: &mut [u8]) -> f32 {
        match channel {
            Some(channel) => channel.read_scales(&mut self.floats[..int.groups(self.projection.depth())]),
            None => self.floats.fill(0.0),
        }
        let largest_code = if int.has_zeros { u8::MAX >> (8 - int.code.bits()) } else { int.code.midpoint() };
        let multiplier = if self.layout.prescaled {
            prescale(&mut self.floats, self.layout.element, integer_unit(self.layout.element, int.code, slot)) as f32
        } else {
            self.bring_into_range(int.scale_type, largest_code)
        };
        self.store_scales(slot, out);
        multiplier
    }

    fn store_scales(&mut self, slot: usize, out: &mut [u8]) {
        self.narrow();
        for (group, scale) in out.as_chunks_mut().0.as_chunks_mut::<STRIP>().0.iter_mut().zip(&self.narrowed) {
            group[self.layout.arrangement.group_slot(slot)] = scale.to_le_bytes();
        }
    }

    /// Divides `floats` by the multiplier that it returns.
    fn bring_into_range(&mut self, source: Float, largest_code: u8) -> f32 {
        let largest = f64::from(largest_finite(&self.floats)) * f64::from(largest_code);
        let multiplier = multiplier(largest, source, self.layout.element);
        if multiplier != 1.0 {
            self.floats.iter_mut().for_each(|value| *value /= multiplier);
        }
        multiplier
    }

    fn narrow(&mut self) {
        match self.layout.element {
            Float::Bf16 => self.narrowed.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(&self.floats),
            _ => self.narrowed.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&self.floats),
        }
    }
}

/// Infinities and NaNs are stored as they are, and spoil their own channel as they do on any device.
fn largest_finite(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and integer maxima vectorize.
    let magnitudes = values.iter().map(|value| if value.is_finite() { value.abs().to_bits() } else { 0 });
    f32::from_bits(magnitudes.fold(0, u32::max))
}

/// The power of two by which a channel whose weights reach `largest` is divided to be stored as `element`.
fn multiplier(largest: f64, source: Float, element: Float) -> f32 {
    // bf16 has the range of the f32 sums, so raising its weights would gain nothing and could overflow those.
    let (limit, top_exponent, may_underflow) = match element {
        Float::Bf16 => (bf16::MAX.to_f64(), 126, false),
        _ => (f16::MAX.to_f64(), 14, source != element),
    };
    if largest == 0.0 || (largest <= limit && !may_underflow) {
        return 1.0;
    }
    let exponent = (largest.to_bits() >> 52) as i32 - 1023;
    2f32.powi((exponent - top_exponent).max(f32::MIN_EXP - 1))
}
