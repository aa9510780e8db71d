//! Compares a GPU's kernels with the CPU's before it first uses them: all of an Intel GPU's, and on CUDA those for FP4,
//! for the expert cache and for the rest of a decoder.
//!
//! Those kernels are tested on little or none of their hardware, so a fault of a chip or its compiler must show here.

mod attention;
mod fp4;
mod kernels;
mod layers;
mod norm;
mod recurrent;
mod sample;
mod trial;
mod twin;
mod verdicts;
mod weights;
mod xpu;

use verdicts::Verdicts;

use super::plan::variants::Element;
use super::{Device, Gpu, Kind, is_emulated};
use crate::backend::LayerSpec;
use crate::error::{Error, Result};
use crate::problem;
use crate::quant::gpu::Layout;

/// Fails unless the kernels that a layer may run on have passed.
pub fn require_layer(gpu: &Gpu, spec: &LayerSpec) -> Result<()> {
    static XPU: Verdicts = Verdicts::new();
    static FP4: [Verdicts; Element::ALL.len()] = [const { Verdicts::new() }; _];
    let device = gpu.device;
    let explain = |barred: &str, error| match error {
        Error::OutOfMemory(_) => error,
        _ => Error::Runtime(format!("{} has failed Nibble's self-check and will not {barred}: {error}", device.name())),
    };
    match (device.kind(), spec) {
        (Kind::Xpu, _) if !is_emulated(Kind::Xpu) => {
            XPU.of(device, || xpu::check(gpu).map_err(|error| explain("be used", error)))
        }
        (Kind::Cuda, LayerSpec::Moe(moe, fc1, _)) if fc1.is_fp4() => {
            let element = Element::from(moe.float);
            FP4[element as usize]
                .of(device, || fp4::check(gpu, element).map_err(|error| explain("run FP4 weights", error)))
        }
        _ => Ok(()),
    }
}

/// Likewise for the expert cache of a layer with these layouts.
pub fn require_twin(device: &'static Device, problem: &problem::Moe, layouts: &[Layout; 2]) -> Result<()> {
    static VERDICTS: Verdicts = Verdicts::new();
    let sample = twin::Sample::like(problem, layouts);
    VERDICTS.of_case(device, format!("{sample:?}"), || sample.check(device))
}

/// Likewise for the kernels of the other operators.
pub fn require_kernels(gpu: &Gpu) -> Result<()> {
    static VERDICTS: Verdicts = Verdicts::new();
    let explain = |error: Error| error.within(format!("the self-check failed on {}", gpu.device.name()));
    VERDICTS.of(gpu.device, || kernels::check(gpu).map_err(explain))
}
