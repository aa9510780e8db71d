//! Borrowed views of the formats beyond plain 4 and 8 bits: 2 bits, FP4, float zero points and `g_idx`.
//!
//! A back end with kernels for such a format asks [`Projection::native`] what it is and reads it through
//! [`Channel::native`]. Every other back end reads the same projection [widened](super::widened).
//!
//! With `g = group(k)`, a weight is `(value(code[k]) - zero[g]) * scale[g] * global_scale`.

use super::{Channel, Order, Projection, Values, Zeros};
use crate::float::{Float, Floats};

/// Twice the value of each E2M1 code, which is a whole number.
pub const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Code {
    Int2,
    Int4,
    Int8,
    /// A 4-bit float, which has no zero point.
    E2m1,
}

impl Code {
    pub const fn bits(self) -> usize {
        match self {
            Self::Int2 => 2,
            Self::Int4 | Self::E2m1 => 4,
            Self::Int8 => 8,
        }
    }

    /// The zero point of weights that store none.
    pub const fn midpoint(self) -> u8 {
        match self {
            Self::E2m1 => 0,
            _ => 1 << (self.bits() - 1),
        }
    }

    /// Element `index` of an array packed lowest index first.
    #[inline]
    pub fn unpack(self, packed: &[u8], index: usize) -> u8 {
        let bit = index * self.bits();
        packed[bit / 8] >> (bit % 8) & u8::MAX >> (8 - self.bits())
    }

    #[inline]
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::E2m1 => f32::from(DOUBLED_E2M1[usize::from(code)]) / 2.0,
            _ => f32::from(code),
        }
    }

    /// Whether every back end reads it as it is. Only such codes have the CUDA orders.
    pub const fn is_plain(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8)
    }
}

/// Which neighbouring codes share a byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    /// Those of one channel, which takes `row_bytes`, padding included. The order is raw unless the code is plain.
    AlongDepth { order: Order, row_bytes: usize },
    /// `[expert][depth][channel / 2]`, the even channel in the low half. Only for E2M1.
    AlongChannels,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ScaleType {
    Float(Float),
    /// MXFP4's: `2^(byte - 127)`, and 255 is NaN.
    E8m0,
    /// NVFP4's: a signed 8-bit float up to 448, with no infinity. 127 and 255 are NaN.
    E4m3,
}

impl ScaleType {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float(kind) => kind.bytes(),
            Self::E8m0 | Self::E4m3 => 1,
        }
    }

    /// Fills `out` with the scales that `bytes` holds. Every one is exact in f32.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::Float(kind) => Floats { kind, bytes }.read(0, out),
            Self::E8m0 => out.iter_mut().zip(bytes).for_each(|(scale, &byte)| *scale = e8m0(byte)),
            Self::E4m3 => out.iter_mut().zip(bytes).for_each(|(scale, &byte)| *scale = e4m3(byte)),
        }
    }
}

fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

fn e4m3(byte: u8) -> f32 {
    let magnitude = match byte & 127 {
        127 => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) << 20) + (120 << 23)),
    };
    if byte < 128 { magnitude } else { -magnitude }
}

#[derive(Debug, Clone, Copy)]
pub enum NativeZeros<'a> {
    /// [`Code::midpoint`] throughout.
    None,
    /// As wide as the codes.
    Packed(Zeros<'a>),
    /// A row per channel, an element per group. They may be fractions, and may lie outside the codes' range.
    Float(Floats<'a>),
}

/// `g_idx`: the group of each depth, the same in every channel. Groups may have any size, and may be empty.
#[derive(Debug, Clone, Copy)]
pub struct Groups<'a>(pub &'a [[u8; 4]]);

impl Groups<'_> {
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|group| u32::from_le_bytes(*group) as usize)
    }

    /// Whether every depth is in the group that it would be in without `g_idx`.
    pub fn is_trivial(&self, block: usize) -> bool {
        self.iter().enumerate().all(|(k, group)| group == k / block)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct NativeValues<'a> {
    pub code: Code,
    pub packing: Packing,
    /// As [`super::IntValues::block`]. It sets the number of groups even where `groups` says who is in them.
    pub block: Option<usize>,
    pub codes: &'a [u8],
    pub scale_type: ScaleType,
    /// A row per channel, an element per group.
    pub scales: &'a [u8],
    /// One per expert. Only FP4 has them.
    pub global_scales: Option<Floats<'a>>,
    pub zeros: NativeZeros<'a>,
    /// Exactly one per depth. Only a dense node has them, and [`Values::quantized`] drops trivial ones.
    pub groups: Option<Groups<'a>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ZeroType {
    None,
    Packed,
    Float,
}

/// What all the channels of a projection have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NativeFormat {
    pub code: Code,
    pub block: Option<usize>,
    pub scale_type: ScaleType,
    pub zeros: ZeroType,
    /// Whether [`Projection::groups`] has something to say.
    pub shuffled: bool,
}

impl NativeFormat {
    /// Scales per channel.
    pub fn groups(&self, depth: usize) -> usize {
        self.block.map_or(1, |block| depth.div_ceil(block))
    }
}

impl NativeValues<'_> {
    fn format(&self) -> NativeFormat {
        let zeros = match self.zeros {
            NativeZeros::None => ZeroType::None,
            NativeZeros::Packed(_) => ZeroType::Packed,
            NativeZeros::Float(_) => ZeroType::Float,
        };
        let Self { code, block, scale_type, .. } = *self;
        NativeFormat { code, block, scale_type, zeros, shuffled: self.groups.is_some() }
    }
}

impl<'a> Values<'a> {
    pub fn native(&self) -> Option<&NativeValues<'a>> {
        match self {
            Self::Widened(widened) => Some(&widened.native),
            Self::Float(_) | Self::Int(_) => None,
        }
    }
}

impl<'a> Projection<'a> {
    /// The format in the file, where [`Self::format`] is a widening of it.
    pub fn native(&self) -> Option<NativeFormat> {
        let [gate, up] = self.matrices().map(|matrix| matrix.values.native().map(NativeValues::format));
        Some(NativeFormat { zeros: gate?.zeros.max(up?.zeros), ..gate? })
    }

    pub fn is_fp4(&self) -> bool {
        self.native().is_some_and(|native| native.code == Code::E2m1)
    }

    /// `None` where depth `k` is in group `k / block`.
    pub fn groups(&self) -> Option<Groups<'a>> {
        self.matrices()[0].values.native()?.groups
    }
}

impl<'a> Channel<'a> {
    /// Panics unless the projection has a [native format](Projection::native).
    pub fn native(&self) -> NativeChannel<'a> {
        let values = self.matrix.values.native().expect("these weights have no native format");
        NativeChannel { channel: *self, values }
    }
}

/// One output channel of one expert, as the file has it.
#[derive(Debug, Clone, Copy)]
pub struct NativeChannel<'a> {
    channel: Channel<'a>,
    pub values: &'a NativeValues<'a>,
}

impl<'a> NativeChannel<'a> {
    pub fn depth(&self) -> usize {
        self.channel.matrix.depth
    }

    /// How many scales the channel has.
    pub fn groups(&self) -> usize {
        self.values.format().groups(self.depth())
    }

    /// The codes in raw order, lowest k in the lowest bits. Those past the depth are arbitrary.
    pub fn codes<'b>(&self, buffer: &'b mut Vec<u8>) -> &'b [u8]
    where
        'a: 'b,
    {
        let (values, row) = (self.values, self.channel.row());
        match values.packing {
            Packing::AlongDepth { order, row_bytes } if values.code.is_plain() => {
                order.raw_row(values.code, values.codes, row, row_bytes, buffer)
            }
            Packing::AlongDepth { row_bytes, .. } => &values.codes[row * row_bytes..][..row_bytes],
            Packing::AlongChannels => {
                let (run, depth) = (self.code_run(), self.depth());
                let pair = |k: usize| run.get(k) | if k + 1 < depth { run.get(k + 1) << 4 } else { 0 };
                buffer.clear();
                buffer.extend((0..depth.div_ceil(2)).map(|byte| pair(2 * byte)));
                buffer
            }
        }
    }

    /// Where the codes of an E2M1 channel lie, in either packing.
    pub fn code_run(&self) -> Nibbles<'a> {
        let Channel { matrix, expert, index } = self.channel;
        let (first, step) = match self.values.packing {
            Packing::AlongDepth { row_bytes, .. } => (2 * self.channel.row() * row_bytes, 1),
            Packing::AlongChannels => (expert * matrix.depth * matrix.channels + index, matrix.channels),
        };
        Nibbles { bytes: self.values.codes, first, step }
    }

    /// The channel's scales as they are stored, in [`NativeFormat::scale_type`].
    pub fn scale_bytes(&self) -> &'a [u8] {
        let row_bytes = self.groups() * self.values.scale_type.bytes();
        &self.values.scales[self.channel.row() * row_bytes..][..row_bytes]
    }

    /// Fills `out`, which has an element per group. The global scale is not in them.
    pub fn read_scales(&self, out: &mut [f32]) {
        self.values.scale_type.decode(self.scale_bytes(), out);
    }

    /// The same for an E2M1 channel, with zero for each block of zeros. Such a block may have any scale, and on a GPU a
    /// huge one would push the channel's others out of range.
    pub fn read_used_scales(&self, out: &mut [f32]) {
        self.read_scales(out);
        let (run, depth) = (self.code_run(), self.depth());
        let block = self.values.block.unwrap_or(depth);
        for (group, scale) in out.iter_mut().enumerate() {
            if (group * block..depth.min((group + 1) * block)).all(|k| run.get(k) & 7 == 0) {
                *scale *= 0.0; // NaN stays
            }
        }
    }

    /// One where the node has none.
    pub fn global_scale(&self) -> f32 {
        self.values.global_scales.map_or(1.0, |scales| scales.get(self.channel.expert))
    }

    /// The zero point of a group, of whichever [`ZeroType`].
    pub fn zero(&self, group: usize) -> f32 {
        match self.values.zeros {
            NativeZeros::None => self.values.code.midpoint().into(),
            NativeZeros::Packed(zeros) => zeros.get(self.values.code, &self.channel, self.groups(), group).into(),
            NativeZeros::Float(zeros) => zeros.get(self.channel.row() * self.groups() + group),
        }
    }
}

/// 4-bit codes at equal distances. Nibbles are counted through `bytes`, the low half of a byte first.
#[derive(Debug, Clone, Copy)]
pub struct Nibbles<'a> {
    pub bytes: &'a [u8],
    pub first: usize,
    pub step: usize,
}

impl Nibbles<'_> {
    #[inline]
    pub fn get(&self, k: usize) -> u8 {
        Code::Int4.unpack(self.bytes, self.first + k * self.step)
    }
}
