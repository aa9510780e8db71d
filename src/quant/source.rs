//! Borrowed views of a node's weights that hide how the file lays them out.
//!
//! `ops` checks every length before it builds a view, so a read out of range is a bug and panics.

use super::Order;
use crate::float::{Float, Floats};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Bits {
    Four,
    Eight,
}

impl Bits {
    pub const fn count(self) -> usize {
        match self {
            Self::Four => 4,
            Self::Eight => 8,
        }
    }

    /// The zero point of weights that store none.
    pub const fn midpoint(self) -> u8 {
        1 << (self.count() - 1)
    }

    /// Element `index` of an array packed lowest index first.
    pub fn unpack(self, packed: &[u8], index: usize) -> u8 {
        match self {
            Self::Four => packed[index / 2] >> (index % 2 * 4) & 15,
            Self::Eight => packed[index],
        }
    }
}

/// Packed zero points; each row is padded to a whole byte.
#[derive(Debug, Clone, Copy)]
pub enum Zeros<'a> {
    /// A row per channel, an element per block.
    PerBlock(&'a [u8]),
    /// A row per expert, an element per channel.
    PerChannel(&'a [u8]),
}

/// `weight = (code - zero) * scale`.
#[derive(Debug, Clone, Copy)]
pub struct IntValues<'a> {
    pub bits: Bits,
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
pub enum Projection<'a> {
    /// Channels in their stored order.
    Whole(Matrix<'a>),
    /// All gate channels, then all up channels.
    Halves(Matrix<'a>),
    /// Gate and up as two matrices of the same sizes, bits and block.
    Pair(Matrix<'a>, Matrix<'a>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Float(Float),
    Int(IntFormat),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IntFormat {
    pub bits: Bits,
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
    fn matrices(&self) -> [&Matrix<'a>; 2] {
        match self {
            Self::Whole(matrix) | Self::Halves(matrix) => [matrix, matrix],
            Self::Pair(gate, up) => [gate, up],
        }
    }

    pub fn experts(&self) -> usize {
        self.matrices()[0].experts
    }

    pub fn channels(&self) -> usize {
        match self {
            Self::Whole(matrix) | Self::Halves(matrix) => matrix.channels,
            Self::Pair(gate, _) => 2 * gate.channels,
        }
    }

    pub fn depth(&self) -> usize {
        self.matrices()[0].depth
    }

    pub fn has_bias(&self) -> bool {
        self.matrices().iter().any(|matrix| matrix.bias.is_some())
    }

    /// The byte order in the model's file.
    pub fn order(&self) -> Order {
        match self.matrices()[0].values {
            Values::Float(_) => Order::Raw,
            Values::Int(values) => values.order,
        }
    }

    pub fn format(&self) -> Format {
        let has_zeros = |matrix: &&Matrix| matches!(matrix.values, Values::Int(IntValues { zeros: Some(_), .. }));
        match self.matrices()[0].values {
            Values::Float(values) => Format::Float(values.kind),
            Values::Int(values) => Format::Int(IntFormat {
                bits: values.bits,
                block: values.block,
                scale_type: values.scales.kind,
                has_zeros: self.matrices().iter().any(has_zeros),
            }),
        }
    }

    pub fn channel(&self, expert: usize, channel: usize) -> Channel<'_> {
        let (matrix, index) = match self {
            Self::Whole(matrix) => (matrix, channel),
            Self::Halves(matrix) => (matrix, channel % 2 * (matrix.channels / 2) + channel / 2),
            Self::Pair(..) => (self.matrices()[channel % 2], channel / 2),
        };
        Channel { matrix, expert, index }
    }
}

/// One output channel of one expert. A reader for the other [`Format`] panics.
#[derive(Debug, Clone, Copy)]
pub struct Channel<'a> {
    matrix: &'a Matrix<'a>,
    expert: usize,
    index: usize,
}

impl<'a> Channel<'a> {
    fn row(&self) -> usize {
        self.expert * self.matrix.channels + self.index
    }

    fn ints(&self) -> &'a IntValues<'a> {
        match &self.matrix.values {
            Values::Int(values) => values,
            Values::Float(_) => panic!("float weights have no codes"),
        }
    }

    /// Zero where the node has none.
    pub fn bias(&self) -> f32 {
        self.matrix.bias.map_or(0.0, |bias| bias.get(self.row()))
    }

    /// The channel's `depth` unquantized weights.
    pub fn floats(&self) -> Floats<'a> {
        let Values::Float(Floats { kind, bytes }) = self.matrix.values else {
            panic!("quantized weights have no floats");
        };
        let row_bytes = self.matrix.depth * kind.bytes();
        Floats { kind, bytes: &bytes[self.row() * row_bytes..][..row_bytes] }
    }

    /// The codes in raw order, lowest k in the lowest bits. Those past the depth are arbitrary.
    pub fn codes<'b>(&self, buffer: &'b mut Vec<u8>) -> &'b [u8]
    where
        'a: 'b,
    {
        let values = self.ints();
        values.order.raw_row(values.bits, values.codes, self.row(), values.row_bytes, buffer)
    }

    /// Fills `out`, which has [`IntFormat::groups`] elements.
    pub fn read_scales(&self, out: &mut [f32]) {
        self.ints().scales.read(self.row() * out.len(), out);
    }

    /// Fills `out`, which has [`IntFormat::groups`] elements.
    pub fn read_zeros(&self, out: &mut [u8]) {
        let &IntValues { bits, zeros, .. } = self.ints();
        let row_bytes = |elements: usize| (elements * bits.count()).div_ceil(8);
        match zeros {
            None => out.fill(bits.midpoint()),
            Some(Zeros::PerBlock(packed)) => {
                let row = &packed[self.row() * row_bytes(out.len())..];
                out.iter_mut().enumerate().for_each(|(group, zero)| *zero = bits.unpack(row, group));
            }
            Some(Zeros::PerChannel(packed)) => {
                out.fill(bits.unpack(&packed[self.expert * row_bytes(self.matrix.channels)..], self.index));
            }
        }
    }
}
