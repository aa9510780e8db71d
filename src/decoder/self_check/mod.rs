//! Compares the decoder's kernels with plain arithmetic before a device first runs them.
//!
//! Those kernels are tested on an emulation only, so whatever a real GPU does otherwise must show here.

mod attention;
mod bench;
mod rows;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use bench::Bench;

use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::Device;

/// A device is checked once, unless memory was short.
pub fn require(device: &'static Device) -> Result<()> {
    static VERDICTS: Mutex<BTreeMap<usize, Result<()>>> = Mutex::new(BTreeMap::new());
    let mut verdicts = VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(verdict) = verdicts.get(&device.index()) {
        return verdict.clone();
    }
    let verdict = check(device).map_err(|error| error.within(format!("the self-check failed on {}", device.name())));
    if !matches!(verdict, Err(Error::OutOfMemory(_))) {
        verdicts.insert(device.index(), verdict.clone());
    }
    verdict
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
