//! The check of CUDA's FP4 kernels.

use super::layers::Sample;
use super::weights::Storage;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::Gpu;
use crate::gpu::plan::tile::runnable;
use crate::gpu::plan::variants::{Element, Form};
use crate::quant::native::ScaleType;

const MXFP4: Storage = Storage::Fp4 { scale_type: ScaleType::E8m0, block: 32 };
const NVFP4: Storage = Storage::Fp4 { scale_type: ScaleType::E4m3, block: 16 };

/// One sample overruns the largest tile both ways. The other routes itself, and gives every split of the depth a step.
pub fn check(gpu: &Gpu, element: Element) -> Result<()> {
    let [many, few] = if element == Element::Bf16 { [Float::Bf16; 2] } else { [Float::F16, Float::F32] };
    [Sample::moe(many, MXFP4, 170, [96, 160]), Sample::moe(few, NVFP4, 3, [1056, 64])].iter().try_for_each(|sample| {
        let machine = gpu.device.machine();
        let variants = runnable(&machine).filter(|variant| variant.forms().contains(&Form::Fp4));
        sample.check(gpu, false, variants.map(|variant| (variant.name(), variant.kernel_name(element, Form::Fp4))))
    })
}
