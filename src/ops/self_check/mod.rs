//! Compares kernels with the CPU's before a device first uses them: all of an Intel GPU's, and CUDA's for FP4.
//!
//! Those kernels are tested on little or none of their hardware, so a fault of a chip or its compiler must show here.

mod fp4;
mod rows;
mod sample;
mod verdicts;
mod weights;
mod xpu;

pub use rows::{bound_of, compare_rows};
pub use verdicts::Verdicts;

use super::checked::Checked;
use crate::error::{Error, Result};
use crate::gpu::{self, Device, Kind};
use crate::plan::variants::Element;

/// Fails unless the kernels that `node` may run on have passed.
pub(super) fn require(device: &'static Device, node: &Checked) -> Result<()> {
    static XPU: Verdicts = Verdicts::new();
    static FP4: [Verdicts; Element::ALL.len()] = [const { Verdicts::new() }; _];
    let explain = |barred: &str, error| match error {
        Error::OutOfMemory(_) => error,
        _ => Error::Runtime(format!("{} has failed Nibble's self-check and will not {barred}: {error}", device.name())),
    };
    match (device.kind(), node) {
        (Kind::Xpu, _) if !gpu::is_emulated(Kind::Xpu) => {
            XPU.of(device, || xpu::check(device).map_err(|error| explain("be used", error)))
        }
        (Kind::Cuda, Checked::Moe(moe, fc1, _)) if fc1.is_fp4() => {
            let element = Element::from(moe.float);
            let check = || fp4::check(device, element).map_err(|error| explain("run FP4 weights", error));
            FP4[element as usize].of(device, check)
        }
        _ => Ok(()),
    }
}
