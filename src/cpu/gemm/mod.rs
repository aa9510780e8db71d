//! The matrix products. They are written once, over [`super::isa::Isa`], but for the plain ones that run on any CPU.
#![allow(unsafe_code)]

mod decode;
pub mod float;
pub mod fused;
pub mod int8;
pub mod portable;
mod read;
mod stream;
mod walk;
