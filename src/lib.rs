//! An ONNX Runtime plugin that runs `MatMulNBits`, `QMoE` and `MoE` on its own kernels.

pub mod cpu;
pub mod error;
pub mod float;
pub mod gpu;
pub mod plan;
pub mod problem;
pub mod quant;
