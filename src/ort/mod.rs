//! ONNX Runtime's C API: generated bindings and thin wrappers.
//!
//! Nothing here is global, because one process can hold two runtimes (Python's and onnxruntime-genai's).
#![allow(unsafe_code)]

mod api;
mod context;
mod domain;
mod graph;
mod inference;
mod initializers;
mod kernel_info;
mod logger;
mod mapped;
mod object;
mod pairs;
/// Written by `generate.sh` from the headers of ONNX Runtime 1.26 (conda-forge's `onnxruntime-cpp` has them).
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys;
mod value;

pub use api::{Api, Owned, array, c_string, contain, entry_point, text};
pub(crate) use api::{call, fetch, function};
pub use context::KernelContext;
pub use domain::Domain;
pub use graph::GraphReader;
pub use inference::Inference;
pub use initializers::ReplacedInitializers;
pub use kernel_info::KernelInfo;
pub use logger::Logger;
pub use mapped::MappedFiles;
pub use object::{Exported, export, method, release, state, state_mut};
pub use pairs::Pairs;
pub use value::{FLOAT8E8M0, note_failed_allocation, onnx_type, tensor};
