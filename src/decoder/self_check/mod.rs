//! Compares the decoder's kernels with plain arithmetic before a device first runs them.
//!
//! Those kernels have run on one model of GPU, so whatever another does otherwise must show here.

mod attention;
mod bench;
mod rows;

use bench::Bench;

use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::Device;
use crate::ops::Verdicts;

pub fn require(device: &'static Device) -> Result<()> {
    static VERDICTS: Verdicts = Verdicts::new();
    let explain = |error: Error| error.within(format!("the self-check failed on {}", device.name()));
    VERDICTS.of(device, || check(device).map_err(explain))
}

fn check(device: &'static Device) -> Result<()> {
    let mut bench = Bench::new(device)?;
    for float in [Float::F16, Float::Bf16, Float::F32] {
        bench.trial("map", float, rows::check_map)?;
        bench.trial("norm", float, |bench| rows::check_norm(bench, 0))?;
        bench.trial("norm with a router", float, |bench| rows::check_norm(bench, 7))?;
        bench.trial("gather", float, rows::check_gather)?;
        for sample in attention::SAMPLES {
            bench.trial(&sample.to_string(), float, |bench| sample.check(bench))?;
        }
    }
    Ok(())
}
