//! The check of every kernel of an Intel GPU.

use super::layers::Sample;
use super::weights::Storage;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::Gpu;
use crate::gpu::plan::xpu_variants::{Family, Form, VARIANTS};
use crate::quant::Code;

pub fn check(gpu: &Gpu) -> Result<()> {
    for family in [Family::Float, Family::Quant, Family::W4a8] {
        for form in family.forms() {
            for sample in samples(form) {
                let variants = VARIANTS.iter().filter(|variant| variant.family == family);
                let named = variants.map(|variant| (variant.name(), variant.kernel_name(form)));
                sample.check(gpu, family == Family::W4a8, named)?;
            }
        }
    }
    Ok(())
}

/// Between them they fill the largest tile and overrun it both ways, give every sub-group that shares the depth a step,
/// route in one launch and in two, store by blocks and by elements, and have every type that `form` serves.
fn samples(form: Form) -> [Sample; 3] {
    let [many, few, deep] = match form {
        Form::F16 => [Float::F16, Float::F16, Float::F32],
        Form::Bf16 => [Float::Bf16; 3],
        _ => [Float::F16, Float::Bf16, Float::F32],
    };
    let storage = match form {
        Form::F16 | Form::Bf16 => Storage::Floats,
        Form::Int4 => Storage::Int { code: Code::Int4, block: 16, has_zeros: true },
        Form::Int8 => Storage::Int { code: Code::Int8, block: 32, has_zeros: false },
        Form::W4a8 { group, zeros } => Storage::Int { code: Code::Int4, block: group, has_zeros: zeros },
    };
    [
        Sample::moe(many, storage, 260, [96, 144]),
        Sample::moe(few, storage, 3, [288, 40]),
        Sample::dense(deep, storage, 19, [77, 2080]),
    ]
}
