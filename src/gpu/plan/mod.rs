//! Problem and device facts -> kernel, tile and scratch size. Pure, so it is tested without a GPU.

pub mod cost;
mod fitted;
mod kind;
pub mod planner;
pub mod routing;
pub mod scratch;
pub mod tile;
#[path = "../../../kernels/cuda/variants.rs"]
pub mod variants;
pub mod xpu;
#[path = "../../../kernels/xpu/variants.rs"]
pub mod xpu_variants;

pub use kind::Kind;
