//! The plugin providers. Every `extern "C"` function here is called only by the runtime, under the contract of the
//! table that holds it.
#![allow(unsafe_code)]

mod allocator;
mod domain;
mod factory;
mod kernel;
mod memcpy;
mod memory_calls;
mod placer;
mod provider;
mod region;
mod registry;
mod stream;
mod transfer;

pub use factory::Factory;
