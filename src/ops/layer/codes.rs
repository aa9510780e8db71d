//! The tensors of a `DequantizeLinear`: codes without any padding, and the scale that each one has.

use crate::quant::Code;

/// The channels and the depths that are transposed at once. The depths fill whole bytes.
const TILE: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Codes<'a> {
    pub code: Code,
    pub is_signed: bool,
    pub bytes: &'a [u8],
}

impl Codes<'_> {
    /// A signed code has the midpoint added.
    #[inline]
    pub fn get(self, index: usize) -> u8 {
        self.code.unpack(self.bytes, index) ^ if self.is_signed { self.code.midpoint() } else { 0 }
    }

    /// Puts each channel's codes at the start of its row of `out`, which holds zeros.
    pub fn copy_rows(self, sizes: [usize; 2], strides: [usize; 2], out: &mut [u8]) {
        // A constant width makes the loops several times faster.
        match self.code {
            Code::Int2 => Self { code: Code::Int2, ..self }.copy_tiles(sizes, strides, out),
            Code::Int4 => Self { code: Code::Int4, ..self }.copy_tiles(sizes, strides, out),
            _ => Self { code: Code::Int8, ..self }.copy_tiles(sizes, strides, out),
        }
    }

    #[inline(always)]
    fn copy_tiles(self, [channels, depth]: [usize; 2], [across, down]: [usize; 2], out: &mut [u8]) {
        let (bits, row_bytes) = (self.code.bits(), out.len() / channels);
        let mut tile = [[0; TILE]; TILE];
        for (strip, rows) in out.chunks_mut(TILE * row_bytes).enumerate() {
            for start in (0..depth).step_by(TILE) {
                let (first, count) = (strip * TILE * across + start * down, TILE.min(depth - start));
                let width = rows.len() / row_bytes;
                // In the file's order.
                if down == 1 {
                    (0..width).for_each(|n| (0..count).for_each(|k| tile[n][k] = self.get(first + n * across + k)));
                } else {
                    (0..count).for_each(|k| (0..width).for_each(|n| tile[n][k] = self.get(first + k * down + n)));
                }
                for (row, codes) in rows.chunks_mut(row_bytes).zip(&tile) {
                    let bytes = &mut row[start * bits / 8..][..(count * bits).div_ceil(8)];
                    for (byte, codes) in bytes.iter_mut().zip(codes.chunks_exact(8 / bits)) {
                        *byte = codes.iter().enumerate().fold(0, |byte, (place, code)| byte | code << (place * bits));
                    }
                }
            }
        }
    }
}

/// Which codes share a scale and a zero point. The axis has `size` entries, which lie `inner` codes apart.
#[derive(Clone, Copy)]
pub(super) enum Spread {
    Tensor,
    Axis { size: usize, inner: usize },
    Blocks { size: usize, inner: usize, block: usize },
}

impl Spread {
    /// Of the scale of the code at `index`.
    pub fn index(self, index: usize) -> usize {
        match self {
            Self::Tensor => 0,
            Self::Axis { size, inner } => index / inner % size,
            Self::Blocks { size, inner, block } => {
                let line = index / inner;
                (line / size * size.div_ceil(block) + line % size / block) * inner + index % inner
            }
        }
    }

    /// In every channel of a matrix, a new scale starts only at multiples of this depth.
    pub fn run(self, [channels, depth]: [usize; 2], [_, down]: [usize; 2]) -> usize {
        match self {
            Self::Tensor => depth,
            Self::Axis { size, inner } if down == channels && channels.is_multiple_of(size * inner) => depth,
            Self::Axis { inner, .. } if inner.is_multiple_of(down) => gcd(inner / down, depth),
            Self::Blocks { size, inner, block } if inner == down && size == depth => block,
            Self::Blocks { size, inner, block } if inner == down => gcd(gcd(block.min(size), size), depth),
            _ => 1,
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
