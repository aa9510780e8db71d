//! The kernels of `nibble_recurrent.h`.

use crate::backend::{Kernel, Threads};
use crate::cpu::variant::Variant;
use crate::error::Result;

pub unsafe fn run(kernel: &dyn Kernel, _: &dyn Threads, _: &Variant) -> Result<()> {
    unreachable!("the CPU has no kernel {}", kernel.name())
}
