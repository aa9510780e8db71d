//! The tensors of a `DequantizeLinear`: codes without any padding, and the scale that each one has.

use crate::quant::Code;

/// The depths that are transposed at once, and the bytes of each.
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

    /// Fills `out` with the packed codes from `index` on. Those past the tensor's end are arbitrary.
    fn read(self, index: usize, out: &mut [u8]) {
        let bits = self.code.bits();
        let (bytes, shift) = (&self.bytes[index * bits / 8..], index * bits % 8);
        let signs = if self.is_signed { u8::MAX / (u8::MAX >> (8 - bits)) * self.code.midpoint() } else { 0 };
        out.iter_mut().zip(bytes).for_each(|(to, byte)| *to = (byte ^ signs) >> shift);
        if shift > 0 {
            out.iter_mut().zip(&bytes[1..]).for_each(|(to, next)| *to |= (next ^ signs) << (8 - shift));
        }
    }

    /// Puts each channel's codes at the start of its row of `out`.
    pub fn copy_rows(self, [channels, depth]: [usize; 2], [across, down]: [usize; 2], out: &mut [u8]) {
        let (bits, row_bytes) = (self.code.bits(), out.len() / channels);
        if down == 1 {
            for (channel, row) in out.chunks_mut(row_bytes).enumerate() {
                self.read(channel * across, &mut row[..(depth * bits).div_ceil(8)]);
            }
            return;
        }
        let (per_byte, mask) = (8 / bits, u8::MAX >> (8 - bits));
        let (mut lines, mut merged) = ([[0; TILE]; TILE], [[0; TILE]; TILE]);
        for (strip, rows) in out.chunks_mut(TILE * per_byte * row_bytes).enumerate() {
            for start in (0..depth).step_by(TILE) {
                for (k, line) in (start..depth).zip(&mut lines) {
                    self.read(k * down + strip * TILE * per_byte, line);
                }
                // A byte of a line has several channels. For one of them, a byte of `merged` gets several depths.
                for place in 0..per_byte {
                    for (bytes, lines) in merged.iter_mut().zip(lines.chunks(per_byte)) {
                        *bytes = [0; TILE];
                        for (k, line) in lines.iter().enumerate() {
                            let moved = line.iter().map(|byte| (byte >> (place * bits) & mask) << (k * bits));
                            bytes.iter_mut().zip(moved).for_each(|(byte, code)| *byte |= code);
                        }
                    }
                    for (column, row) in rows.chunks_mut(row_bytes).skip(place).step_by(per_byte).enumerate() {
                        let own = row[start / per_byte..].iter_mut().zip(&merged[..TILE / per_byte]);
                        own.for_each(|(to, bytes)| *to = bytes[column]);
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
