//! The three floating-point types of a model, and untyped arrays of them.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The nearest value of this type.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    /// The little-endian bytes of `values`, each rounded to this type.
    pub fn encode(self, values: impl Iterator<Item = f32>) -> Vec<u8> {
        match self {
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Self::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        }
    }
}

/// Little-endian floats with no alignment: external data may start at any byte.
#[derive(Debug, Clone, Copy)]
pub struct Floats<'a> {
    pub kind: Float,
    pub bytes: &'a [u8],
}

impl Floats<'_> {
    pub fn get(&self, index: usize) -> f32 {
        let mut value = [0.0];
        self.read(index, &mut value);
        value[0]
    }

    /// Fills `out` with the elements from `start` on.
    pub fn read(&self, start: usize, out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], to_f32: impl Fn([u8; N]) -> f32) {
            for (value, chunk) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = to_f32(*chunk);
            }
        }
        let size = self.kind.bytes();
        let bytes = &self.bytes[start * size..][..out.len() * size];
        match self.kind {
            Float::F32 => convert(bytes, out, f32::from_le_bytes),
            Float::F16 => convert(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            Float::Bf16 => convert(bytes, out, |b| bf16::from_le_bytes(b).to_f32()),
        }
    }
}
