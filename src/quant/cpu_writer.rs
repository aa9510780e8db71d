//! Repacks one panel at a time into [the CPU's layout](super::cpu).

use half::{bf16, f16};

use super::cpu::{Coding, LINE, PANEL, PARTS, Shape, Storage, ZeroStorage, zeroed};
use super::native::{Code, NativeChannel, ScaleType};
use super::{Channel, FloatBuffer, Projection};
use crate::error::Result;
use crate::float::Float;

/// A scale that is finite in both byte formats, whatever the global scale.
const SMALL_SCALE: u8 = 1;

/// One repacking thread's buffers.
pub struct Writer<'a> {
    source: &'a Projection<'a>,
    shape: Shape,
    /// Whether channels are read as the file has them, rather than as [`Projection::format`] says.
    is_native: bool,
    order: Option<&'a [u32]>,
    row: FloatBuffer,
    codes: Vec<u8>,
    sorted: Vec<u8>,
    /// By group.
    floats: Vec<f32>,
    bytes: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn new(source: &'a Projection<'a>, shape: Shape, is_native: bool, order: Option<&'a [u32]>) -> Result<Self> {
        let (groups, depth) = match shape.storage {
            Storage::Codes(coding) => (coding.groups(source.depth()), source.depth()),
            Storage::Float(_) => (0, 0),
        };
        let (codes, sorted) = (zeroed(depth)?, zeroed(order.map_or(0, <[u32]>::len))?);
        let (row, floats, bytes) = (FloatBuffer::new(source)?, zeroed(groups)?, zeroed(groups)?);
        Ok(Self { source, shape, is_native, order, row, codes, sorted, floats, bytes })
    }

    pub fn write(&mut self, panel: usize, [values, scales, zeros, bias, factors]: [&mut [u8]; PARTS]) {
        let (expert, first) = (panel / self.shape.panels, panel % self.shape.panels * PANEL);
        for lane in 0..PANEL.min(self.source.channels() - first) {
            let channel = self.source.channel(expert, first + lane);
            match self.shape.storage {
                Storage::Float(kind) => match (kind, channel.floats(&mut self.row).bytes) {
                    (Float::F32, bytes) => scatter(values, lane, bytes.as_chunks::<4>().0, |v| v),
                    (_, bytes) => scatter(values, lane, bytes.as_chunks::<2>().0, |v| v),
                },
                Storage::Codes(coding) if self.is_native => {
                    self.write_native([values, scales, zeros, factors], lane, channel.native(), coding);
                }
                Storage::Codes(coding) => self.write_plain([values, scales, zeros], lane, &channel, coding),
            }
            scatter(bias, lane, &[channel.bias()], f32::to_ne_bytes);
        }
    }

    fn write_plain(&mut self, [values, scales, zeros]: [&mut [u8]; 3], lane: usize, channel: &Channel, coding: Coding) {
        let ScaleType::Float(kind) = coding.scale_type else { unreachable!("only FP4 has scales of a byte") };
        write_codes(values, lane, channel.codes(&mut self.codes), coding.code);
        channel.read_scales(&mut self.floats);
        write_floats(scales, lane, &self.floats, kind);
        if coding.zeros == ZeroStorage::Bytes {
            channel.read_zeros(&mut self.bytes);
            scatter(zeros, lane, &self.bytes, |zero| [zero]);
        }
    }

    fn write_native(&mut self, parts: [&mut [u8]; 4], lane: usize, channel: NativeChannel, coding: Coding) {
        let [values, scales, zeros, factors] = parts;
        let mut codes = channel.codes(&mut self.codes);
        if let Some(order) = self.order {
            sort_codes(coding.code, codes, order, &mut self.sorted);
            codes = &self.sorted;
        }
        write_codes(values, lane, codes, coding.code);
        channel.read_scales(&mut self.floats);
        if let ScaleType::Float(kind) = coding.scale_type {
            write_floats(scales, lane, &self.floats, kind);
        } else {
            let factor = channel.global_scale() / 2.0;
            self.bytes.copy_from_slice(channel.scale_bytes());
            let blocks = codes.chunks(coding.block.map_or(codes.len(), |block| block / 2));
            for ((byte, scale), block) in self.bytes.iter_mut().zip(&self.floats).zip(blocks) {
                // A block of zeros may have any scale, and stays zero even if that overflows.
                if (scale * factor).is_infinite() && block.iter().all(|codes| codes & 0x77 == 0) {
                    *byte = SMALL_SCALE;
                }
            }
            scatter(scales, lane, &self.bytes, |scale| [scale]);
            scatter(factors, lane, &[factor], f32::to_ne_bytes);
        }
        if coding.zeros != ZeroStorage::Midpoint {
            self.floats.iter_mut().enumerate().for_each(|(group, zero)| *zero = channel.zero(group));
            match coding.zeros {
                ZeroStorage::Floats(kind) => write_floats(zeros, lane, &self.floats, kind),
                _ => scatter(zeros, lane, &self.floats, |zero| [zero as u8]),
            }
        }
    }
}

fn sort_codes(code: Code, codes: &[u8], order: &[u32], sorted: &mut [u8]) {
    for (byte, depths) in sorted.iter_mut().zip(order.chunks(8 / code.bits())) {
        let codes = depths.iter().enumerate().map(|(at, &k)| code.unpack(codes, k as usize) << (at * code.bits()));
        *byte = codes.sum();
    }
}

/// `kind` holds each of `floats`, so nothing is rounded.
fn write_floats(part: &mut [u8], lane: usize, floats: &[f32], kind: Float) {
    match kind {
        Float::F32 => scatter(part, lane, floats, f32::to_le_bytes),
        Float::F16 => scatter(part, lane, floats, |value| f16::from_f32(value).to_le_bytes()),
        Float::Bf16 => scatter(part, lane, floats, |value| bf16::from_f32(value).to_le_bytes()),
    }
}

/// Moves codes from the raw order to that of [`super::cpu::depth_at`].
pub fn write_codes(values: &mut [u8], lane: usize, codes: &[u8], code: Code) {
    let (words, tail) = codes.as_chunks();
    let last = std::array::from_fn(|byte| tail.get(byte).copied().unwrap_or(0));
    let mut write = |line: usize, words: &[[u8; 4]]| match (values.get_mut(line * LINE..), code.bits()) {
        (Some(lines), 2) => scatter(lines, lane, words, |word| swap_bits(word, [(0x00cc_00cc, 6), (0xf0f0, 12)])),
        (Some(lines), 4) => scatter(lines, lane, words, |word| swap_bits(word, [(0xff00, 8), (0x00f0_00f0, 4)])),
        (Some(lines), _) => scatter(lines, lane, words, |word| word),
        (None, _) => {}
    };
    write(0, words);
    write(words.len(), &[last]);
}

/// For each mask in turn, exchanges its bits with those a distance above them.
fn swap_bits(word: [u8; 4], swaps: [(u32, u32); 2]) -> [u8; 4] {
    let swap = |word: u32, (mask, distance): (u32, u32)| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    swaps.into_iter().fold(u32::from_le_bytes(word), swap).to_le_bytes()
}

/// Writes one channel's `items` down its lane, as far as `part` reaches.
pub fn scatter<T: Copy, const N: usize>(part: &mut [u8], lane: usize, items: &[T], encode: impl Fn(T) -> [u8; N]) {
    for (line, &item) in part.as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0.iter_mut().zip(items) {
        line[lane] = encode(item);
    }
}
