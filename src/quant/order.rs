//! The byte orders in which ONNX files store integer codes.

use super::Code;

/// Codes that the CUDA orders shuffle as one run along k.
const RUN: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// One channel after another, lowest k in the lowest bits.
    Raw,
    /// ORT's order for Ampere: runs are shuffled, and those of neighbouring channels alternate.
    Sm80,
    /// ORT's order for Hopper: the same shuffle, one channel after another.
    Sm90,
}

impl Order {
    /// The multiples that a matrix's channel count and depth must be of.
    pub const fn granule(self, code: Code) -> (usize, usize) {
        match self {
            Self::Raw => (1, 1),
            Self::Sm80 => (16 / code.bits(), RUN),
            Self::Sm90 => (1, RUN),
        }
    }

    /// One channel of `codes` in raw order: borrowed if it is stored so, else rebuilt in `buffer`.
    pub(super) fn raw_row<'a>(
        self,
        code: Code,
        codes: &'a [u8],
        row: usize,
        row_bytes: usize,
        buffer: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        if self == Self::Raw {
            return &codes[row * row_bytes..][..row_bytes];
        }
        let (interleaved, _) = self.granule(code);
        let run_bytes = RUN * code.bits() / 8;
        let rows = &codes[(row - row % interleaved) * row_bytes..][..interleaved * row_bytes];
        let runs = rows.chunks_exact(run_bytes).skip(row % interleaved).step_by(interleaved);
        buffer.resize(row_bytes, 0);
        for (stored, raw) in runs.zip(buffer.chunks_exact_mut(run_bytes)) {
            for (stored, raw) in stored.as_chunks().0.iter().zip(raw.as_chunks_mut().0) {
                *raw = unshuffle(code, stored);
            }
        }
        buffer
    }
}

/// Sixteen stored bytes are four words, and word `w` holds the pairs of codes `w`, `w + 4`, ...:
/// the first code of each pair in its low half, the second in its high half.
fn unshuffle(code: Code, stored: &[u8; 16]) -> [u8; 16] {
    match code {
        Code::Int4 => std::array::from_fn(|pair| {
            let (at, shift) = (pair % 4 * 4 + pair / 8, pair / 4 % 2 * 4);
            (stored[at] >> shift & 15) | (stored[at + 2] >> shift << 4)
        }),
        _ => std::array::from_fn(|k| stored[k / 2 % 4 * 4 + k % 2 * 2 + k / 8]),
    }
}
