//! The layers that are swept. All are f16; MoE layers have an interleaved SwiGLU.

use std::fmt;

use onnxruntime_ep_nibble::gpu::plan::tile::Gemm;
use onnxruntime_ep_nibble::gpu::plan::variants::Form;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// The input's width.
    pub hidden: usize,
    /// A dense layer's output width, or an expert's inner one.
    pub inner: usize,
    /// 1 for a dense layer.
    pub experts: usize,
    pub top_k: usize,
    /// Of int4 weights; 0 for f16 ones.
    pub block: usize,
}

impl Shape {
    /// Channels and depth.
    pub fn matrices(&self) -> Vec<(usize, usize)> {
        let Self { hidden, inner, .. } = *self;
        if self.experts == 1 { vec![(inner, hidden)] } else { vec![(2 * inner, hidden), (hidden, inner)] }
    }

    pub fn gemms(&self) -> Vec<Gemm> {
        let (form, group_shift) = if self.block == 0 { (Form::Silu, 30) } else { (Form::Int4, self.block.ilog2()) };
        let gemm = |(channels, depth)| Gemm { form, channels, depth, group_shift };
        self.matrices().into_iter().map(gemm).collect()
    }

    pub fn weight_bytes(&self) -> usize {
        let weights = self.experts * self.matrices().iter().map(|(channels, depth)| channels * depth).sum::<usize>();
        if self.block == 0 { 2 * weights } else { weights / 2 }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hidden, inner, experts, top_k, block } = *self;
        write!(f, "{hidden} {inner} {experts} {top_k} {block}")
    }
}

const fn moe(hidden: usize, inner: usize, experts: usize, top_k: usize, block: usize) -> Shape {
    Shape { hidden, inner, experts, top_k, block }
}

const fn dense(n: usize, k: usize, block: usize) -> Shape {
    moe(k, n, 1, 1, block)
}

/// Shapes with the token counts to time them at.
pub type Plan = Vec<(Shape, &'static [usize])>;

pub fn fitted() -> Plan {
    #[rustfmt::skip]
    let quantized = [
        dense(4096, 4096, 32), dense(14336, 4096, 32), dense(4096, 14336, 128), dense(512, 2048, 32),
        dense(2048, 2048, 128), dense(1024, 8192, 32), dense(8192, 1024, 64), dense(32000, 2048, 32),
        dense(6144, 6144, 128), dense(2560, 1536, 32),
        moe(2880, 2880, 32, 4, 32), moe(2048, 768, 128, 8, 128), moe(4096, 14336, 8, 2, 128),
        moe(1536, 384, 40, 8, 32), moe(2048, 1408, 64, 6, 64), moe(1024, 3584, 16, 1, 32), moe(3072, 512, 256, 8, 32),
        dense(768, 768, 32), dense(1536, 1024, 64), dense(1280, 3328, 32), dense(3328, 2304, 32), dense(7168, 2560, 128),
        dense(65536, 768, 32), dense(2304, 12288, 32), dense(9216, 7168, 32), dense(2688, 5376, 128), dense(12288, 3072, 64),
        moe(768, 640, 24, 6, 32), moe(1280, 896, 48, 8, 64), moe(2304, 640, 384, 8, 32), moe(3584, 2560, 20, 2, 32),
        moe(3584, 1280, 96, 6, 128),
    ];
    let unquantized = [
        moe(2880, 2880, 32, 4, 0),
        moe(2048, 768, 128, 8, 0),
        moe(4096, 7168, 8, 2, 0),
        moe(1024, 1024, 16, 4, 0),
        moe(768, 640, 24, 6, 0),
    ];
    let tokens: &[usize] = &[1, 2, 4, 8, 16, 24, 48, 64, 128, 200, 256, 512, 800, 1024, 2400, 4096];
    quantized.into_iter().chain(unquantized).map(|shape| (shape, tokens)).collect()
}

/// Shapes and token counts that the fit never sees.
pub fn held_out() -> Plan {
    #[rustfmt::skip]
    let shapes = [
        // The experts of Granite 1B and 3B, Phi-3.5-MoE, OLMoE, Qwen1.5-MoE, Qwen3-235B and Qwen3-Next, then odd ones.
        moe(1024, 512, 32, 8, 32), moe(1536, 512, 40, 8, 32), moe(4096, 6400, 16, 2, 32), moe(2048, 1024, 64, 8, 128),
        moe(2048, 1408, 60, 4, 64), moe(4096, 1536, 128, 8, 128), moe(2048, 512, 512, 10, 32), moe(2560, 1792, 24, 3, 64),
        moe(3072, 2048, 12, 2, 128), moe(1024, 512, 32, 8, 0),
        dense(1024, 1024, 32), dense(49152, 1024, 32), dense(5120, 2880, 32), dense(2880, 4096, 64), dense(3072, 3072, 128),
        dense(11008, 4096, 128), dense(3584, 18944, 32), dense(8192, 8192, 64), dense(1536, 8960, 128), dense(5120, 5120, 128),
    ];
    let tokens: &[usize] = &[1, 3, 12, 40, 180, 700, 3000];
    shapes.into_iter().map(|shape| (shape, tokens)).collect()
}
