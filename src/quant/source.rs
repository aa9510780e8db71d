//! Borrowed views of a node's weights that hide how the file lays them out.
//!
//! `ops` checks every length before it builds a view, so a read out of range is a bug and panics.

use super::Order;
use super::native::{Code, Packing};
use super::widened::{self, FloatBuffer, Widened};
use crate::float::{Float, Floats};

/// Packed zero points; each row is padded to a whole byte.
#[derive(Debug, Clone, Copy)]
pub enum Zeros<'a> {
    /// A row per channel, an element per block.
    PerBlock(&'a [u8]),
    /// A row per expert, an element per channel.
    PerChannel(&'a [u8]),
}

impl Zeros<'_> {
    /// The zero point of one of the `groups` of `channel`.
    #[inline]
    pub(super) fn get(self, code: Code, channel: &Channel, groups: usize, group: usize) -> u8 {
        let (packed, row, length, index) = match self {
            Self::PerBlock(packed) => (packed, channel.row(), groups, group),
            Self::PerChannel(packed) => (packed, channel.expert, channel.matrix.channels, channel.index),
        };
        code.unpack(&packed[row * (length * code.bits()).div_ceil(8)..], index)
    }
}

/// `weight = (code - zero) * scale`.
#[derive(Debug, Clone, Copy)]
pub struct IntValues<'a> {
    /// One that [is plain](Code::is_plain).
    pub code: Code,
    pub order: Order,
    /// Codes per scale: a power of two from 16 up, or `None` for one scale per channel. The last block may be partial.
    pub block: Option<usize>,
    /// Stored bytes per channel, which may include padding past the depth.
    pub row_bytes: usize,
    pub codes: &'a [u8],
    pub scales: Floats<'a>,
    pub zeros: Option<Zeros<'a>>,
}

#[derive(Debug, Clone, Copy)]
pub enum Values<'a> {
    Float(Floats<'a>),
    Int(IntValues<'a>),
    /// Any other format, which reads as one of the two above. [`Values::quantized`] makes it.
    Widened(Widened<'a>),
}

impl Values<'_> {
    fn format(&self) -> Format {
        match *self {
            Self::Float(values) => Format::Float(values.kind),
            Self::Int(IntValues { code, block, scales, zeros, .. }) => {
                Format::Int(IntFormat { code, block, scale_type: scales.kind, has_zeros: zeros.is_some() })
            }
            Self::Widened(widened) => widened.format,
        }
    }
}

/// One weight input with its scales, zero points and bias. A dense node has one expert.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    pub experts: usize,
    pub channels: usize,
    pub depth: usize,
    pub values: Values<'a>,
    pub bias: Option<Floats<'a>>,
}

/// The weights of one GEMM. Gate and up channels always read as alternating, wherever they are stored.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "views are `Copy`, and a node has two")]
pub enum Projection<'a> {
    /// Channels in their stored order.
    Whole(Matrix<'a>),
    /// All gate channels, then all up channels.
    Halves(Matrix<'a>),
    /// Gate and up as two matrices of the same sizes, bits and block.
    Pair(Matrix<'a>, Matrix<'a>),
    /// The first one's experts, and then more of their sizes and format, which are slices of the second's channels.
    /// Neither has a [native format](Self::native).
    Joined(&'a Self, &'a Self, Slicing),
}

/// Which channels belong to which slice.
#[derive(Debug, Clone, Copy)]
pub enum Slicing {
    /// One slice's follow another's.
    Stacked,
    /// The slices take turns.
    Alternating,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Float(Float),
    Int(IntFormat),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IntFormat {
    /// One that [is plain](Code::is_plain).
    pub code: Code,
    /// As [`IntValues::block`].
    pub block: Option<usize>,
    pub scale_type: Float,
    pub has_zeros: bool,
}

impl IntFormat {
    /// Scales per channel.
    pub fn groups(&self, depth: usize) -> usize {
        self.block.map_or(1, |block| depth.div_ceil(block))
    }
}

impl<'a> Projection<'a> {
    pub(super) fn matrices(&self) -> [&Matrix<'a>; 2] {
        match self {
            Self::Whole(matrix) | Self::Halves(matrix) => [matrix, matrix],
            Self::Pair(gate, up) => [gate, up],
            Self::Joined(first, ..) => first.matrices(),
        }
    }

    pub fn experts(&self) -> usize {
        match self {
            Self::Joined(first, second, _) => first.experts() + second.channels() / first.channels(),
            _ => self.matrices()[0].experts,
        }
    }

    pub fn channels(&self) -> usize {
        match self {
            Self::Whole(matrix) | Self::Halves(matrix) => matrix.channels,
            Self::Pair(gate, _) => 2 * gate.channels,
            Self::Joined(first, ..) => first.channels(),
        }
    }

    pub fn depth(&self) -> usize {
        self.matrices()[0].depth
    }

    pub fn has_bias(&self) -> bool {
        match self {
            Self::Joined(first, second, _) => first.has_bias() || second.has_bias(),
            _ => self.matrices().iter().any(|matrix| matrix.bias.is_some()),
        }
    }

    /// The byte order in the model's file; `None` for codes that are packed along the channels.
    pub fn order(&self) -> Option<Order> {
        match self.matrices()[0].values {
            Values::Float(_) => Some(Order::Raw),
            Values::Int(values) => Some(values.order),
            Values::Widened(widened) => match widened.native.packing {
                Packing::AlongDepth { order, .. } => Some(order),
                Packing::AlongChannels => None,
            },
        }
    }

    /// What a [`Channel`] reads as, which is wider than the file's format where there is a [`Self::native`] one.
    pub fn format(&self) -> Format {
        match self.matrices().map(|matrix| matrix.values.format()) {
            [Format::Int(gate), Format::Int(up)] => {
                Format::Int(IntFormat { has_zeros: gate.has_zeros || up.has_zeros, ..gate })
            }
            [format, _] => format,
        }
    }

    pub fn channel(&self, expert: usize, channel: usize) -> Channel<'_> {
        let (matrix, index) = match self {
            Self::Whole(matrix) => (matrix, channel),
            Self::Halves(matrix) => (matrix, channel % 2 * (matrix.channels / 2) + channel / 2),
            Self::Pair(..) => (self.matrices()[channel % 2], channel / 2),
            Self::Joined(first, second, slicing) => {
                return match (expert.checked_sub(first.experts()), slicing) {
                    (None, _) => first.channel(expert, channel),
                    (Some(slice), Slicing::Stacked) => second.channel(0, slice * first.channels() + channel),
                    (Some(slice), Slicing::Alternating) => {
                        second.channel(0, channel * (second.channels() / first.channels()) + slice)
                    }
                };
            }
        };
        Channel { matrix, expert, index }
    }

    /// The same weights with each channel cut into `slices` channels, if the bytes can be read so.
    pub fn sliced_in_depth(self, slices: usize) -> Option<Self> {
        let Self::Whole(matrix @ Matrix { values: Values::Int(int), .. }) = self else { return None };
        let (depth, block) = (matrix.depth / slices, int.block?);
        let has_whole_zeros = int.zeros.is_none() || (depth / block * int.code.bits()).is_multiple_of(8);
        let can_cut =
            int.order == Order::Raw && depth.is_multiple_of(block) && has_whole_zeros && matrix.bias.is_none();
        let values = Values::Int(IntValues { row_bytes: int.row_bytes / slices, ..int });
        (slices == 1 || can_cut).then_some(Self::Whole(Matrix {
            channels: matrix.channels * slices,
            depth,
            values,
            ..matrix
        }))
    }
}

/// One output channel of one expert. A reader for the other [`Format`] panics.
#[derive(Debug, Clone, Copy)]
pub struct Channel<'a> {
    pub(super) matrix: &'a Matrix<'a>,
    pub(super) expert: usize,
    pub(super) index: usize,
}

impl<'a> Channel<'a> {
    pub(super) fn row(&self) -> usize {
        self.expert * self.matrix.channels + self.index
    }

    /// Zero where the node has none.
    pub fn bias(&self) -> f32 {
        self.matrix.bias.map_or(0.0, |bias| bias.get(self.row()))
    }

    /// The channel's `depth` unquantized weights.
    pub fn floats<'b>(&self, buffer: &'b mut FloatBuffer) -> Floats<'b>
    where
        'a: 'b,
    {
        match self.matrix.values {
            Values::Float(Floats { kind, bytes }) => {
                let row_bytes = self.matrix.depth * kind.bytes();
                Floats { kind, bytes: &bytes[self.row() * row_bytes..][..row_bytes] }
            }
            _ => widened::floats(self.native(), buffer),
        }
    }

    /// The codes in raw order, lowest k in the lowest bits. Those past the depth are arbitrary.
    pub fn codes<'b>(&self, buffer: &'b mut Vec<u8>) -> &'b [u8]
    where
        'a: 'b,
    {
        match self.matrix.values {
            Values::Int(values) => {
                values.order.raw_row(values.code, values.codes, self.row(), values.row_bytes, buffer)
            }
            _ => widened::codes(self.native(), buffer),
        }
    }

    /// Fills `out`, which has [`IntFormat::groups`] elements.
    pub fn read_scales(&self, out: &mut [f32]) {
        match self.matrix.values {
            Values::Int(values) => values.scales.read(self.row() * out.len(), out),
            _ => widened::read_scales(self.native(), out),
        }
    }

    /// Fills `out`, which has [`IntFormat::groups`] elements.
    pub fn read_zeros(&self, out: &mut [u8]) {
        let groups = out.len();
        match self.matrix.values {
            Values::Int(IntValues { code, zeros: None, .. }) => out.fill(code.midpoint()),
            Values::Int(IntValues { code, zeros: Some(zeros), .. }) => {
                out.iter_mut().enumerate().for_each(|(group, zero)| *zero = zeros.get(code, self, groups, group));
            }
            _ => widened::read_zeros(self.native(), out),
        }
    }
}
