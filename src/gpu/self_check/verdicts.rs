//! Remembers how each device did in a self-check.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use crate::error::{Error, Result};
use crate::gpu::Device;

/// For the devices of one kind.
#[derive(Default)]
pub struct Verdicts(Mutex<BTreeMap<usize, Result<()>>>);

impl Verdicts {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// A device is checked once, unless memory was short.
    pub fn of(&self, device: &Device, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut verdicts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let verdict = verdicts.get(&device.index()).cloned().unwrap_or_else(check);
        if !matches!(verdict, Err(Error::OutOfMemory(_))) {
            verdicts.insert(device.index(), verdict.clone());
        }
        verdict
    }
}
