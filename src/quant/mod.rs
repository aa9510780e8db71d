//! Weight layouts: those that ONNX files hold, read a channel at a time, and the back ends' own.

pub(crate) mod cpu;
pub(crate) mod cpu_host;
mod cpu_scales;
mod cpu_writer;
pub mod gpu;
mod gpu_fp4;
mod gpu_fragments;
mod gpu_lines;
mod gpu_prescale;
mod gpu_strip;
#[cfg(test)]
mod gpu_tests;
pub mod native;
#[cfg(test)]
mod native_tests;
mod order;
mod reader;
mod source;
#[cfg(test)]
mod source_tests;
mod widened;

pub(crate) use cpu::zeroed;
pub use native::Code;
pub use order::Order;
pub use reader::WeightReader;
pub use source::{Channel, Format, IntFormat, IntValues, Matrix, Projection, Slicing, Values, Zeros};
pub use widened::FloatBuffer;
