//! Compares every kernel of an Intel GPU with the CPU's before the device is first used.
//!
//! Those kernels are tested on an emulator only, so a fault of the silicon or of its compiler must show here.
#![allow(unsafe_code, reason = "it runs the back ends")]

mod rows;
mod sample;
mod verdicts;

pub use rows::{bound_of, compare_rows};
use sample::Sample;
pub use verdicts::Verdicts;

use super::backend::{Backend, Target};
use crate::cpu;
use crate::error::{Error, Result};
use crate::float::Floats;
use crate::gpu::{self, Device, Kind};
use crate::plan::xpu_variants::{Family, Form, VARIANTS};

pub fn require(device: &'static Device) -> Result<()> {
    static VERDICTS: Verdicts = Verdicts::new();
    if device.kind() != Kind::Xpu || gpu::is_emulated(Kind::Xpu) {
        return Ok(());
    }
    let explain = |error| match error {
        Error::OutOfMemory(_) => error,
        _ => Error::Runtime(format!("{} has failed Nibble's self-check and will not be used: {error}", device.name())),
    };
    VERDICTS.of(device, || check(device).map_err(explain))
}

fn check(device: &'static Device) -> Result<()> {
    for family in [Family::Float, Family::Quant, Family::W4a8] {
        for sample in family.forms().into_iter().flat_map(Sample::all) {
            let expected = run(&sample, Target::Cpu, &[])?;
            for variant in VARIANTS.iter().filter(|variant| variant.family == family) {
                let found = run(&sample, Target::Gpu(device), &[variant.name()]);
                let compared = found.and_then(|found| compare(&found, &expected, &sample));
                compared.map_err(|error| error.within(format!("{} on {sample}", variant.kernel_name(sample.form))))?;
            }
        }
    }
    Ok(())
}

struct OneThread;

impl cpu::Threads for OneThread {
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..tasks).for_each(task);
        Ok(())
    }
}

fn run(sample: &Sample, target: Target, forced: &[String]) -> Result<Vec<f32>> {
    // The CPU's answer is the exact one: it would round activations in its own way.
    let backend = Backend::new(&sample.checked(matches!(target, Target::Gpu(_))), target, forced)?;
    let mut values = vec![0.0; sample.rows * sample.output_width()];
    let mut bytes = vec![0; values.len() * sample.float.bytes()];
    let host = cpu::Context { threads: &OneThread, log: None };
    // SAFETY: a sample's tensors have its problem's sizes.
    unsafe { backend.run_on_host(&host, sample.rows, &sample.inputs(), &mut bytes) }?;
    Floats { kind: sample.float, bytes: &bytes }.read(0, &mut values);
    Ok(values)
}

fn compare(found: &[f32], expected: &[f32], sample: &Sample) -> Result<()> {
    let bound = if matches!(sample.form, Form::W4a8 { .. }) { 4e-2 } else { bound_of(sample.float) };
    compare_rows(found, expected, sample.output_width(), bound)
}
