//! The kernels of a decoder's other operators. The headers in `kernels/include` say what each computes.
//!
//! Each `run` here is unsafe in the same way: its arrays must have the sizes that its launch states.
#![allow(unsafe_code, reason = "a launch gives its arrays by their addresses")]

mod attention;
mod gather;
mod group_router;
mod head_product;
mod map;
mod norm;
mod recurrent;
mod rotary;
mod rowwise;
mod sample;

use std::any::Any;

pub use attention::{MAX_HEAD_DIM, int16};

use super::variant::Variant;
use crate::backend::{Kernel, Threads};
use crate::error::Result;

/// # Safety
/// See above.
pub unsafe fn run(kernel: &dyn Kernel, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match kernel.name() {
            "attention" => attention::run(launch(kernel), threads, variant),
            "gather" => gather::run(launch(kernel), threads, variant),
            "group_router" => group_router::run(launch(kernel), threads, variant),
            "head_product" => head_product::run(launch(kernel), threads, variant),
            "map" => map::run(launch(kernel), threads, variant),
            "norm" => norm::run(launch(kernel), threads, variant),
            "rotary" => rotary::run(launch(kernel), threads, variant),
            "rowwise" => rowwise::run(launch(kernel), threads, variant),
            "sample" => sample::run(launch(kernel), threads, variant),
            _ => recurrent::run(kernel, threads, variant),
        }
    }
}

fn launch<T: Kernel>(kernel: &dyn Kernel) -> &T {
    (kernel as &dyn Any).downcast_ref().expect("a kernel's name goes with its type")
}
