//! The two kinds of GPU, and what each one's kernels ask of their input.

use crate::float::Float;
use crate::quant::Format;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Cuda,
    Xpu,
}

impl Kind {
    /// Elements per row of an intermediate array. Intel's 2D block accesses need rows of at least 64 bytes.
    pub const fn stride(self, width: usize) -> usize {
        width.next_multiple_of(match self {
            Self::Cuda => 8,
            Self::Xpu => 32,
        })
    }

    /// Whether a GEMM can read 16-bit rows that start at `address`, `stride` elements apart.
    pub const fn can_read(self, address: usize, stride: usize) -> bool {
        stride.is_multiple_of(8)
            && match self {
                Self::Cuda => address.is_multiple_of(16),
                Self::Xpu => address.is_multiple_of(64) && stride >= 32,
            }
    }

    /// Whether rows are put in their experts' order as they are staged, and not as a GEMM loads them.
    pub const fn stages_routes(self) -> bool {
        matches!(self, Self::Xpu)
    }

    /// The 16-bit type in which weights of `format` are multiplied. Row scales and multipliers keep a graph of another
    /// type within f16's range. Intel's GPUs have no bf16 arithmetic in which to unpack codes.
    pub const fn element(self, graph: Float, format: Format) -> Float {
        match (self, graph, format) {
            (Self::Cuda, Float::Bf16, _) | (Self::Xpu, Float::Bf16, Format::Float(_)) => Float::Bf16,
            _ => Float::F16,
        }
    }

    /// Whether [`Self::element`] may differ from the graph's type.
    pub const fn may_convert(self, graph: Float) -> bool {
        matches!((self, graph), (_, Float::F32) | (Self::Xpu, Float::Bf16))
    }
}
