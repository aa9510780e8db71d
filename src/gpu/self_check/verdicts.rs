//! Remembers how each device did in a self-check.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use crate::error::{Error, Result};
use crate::gpu::Device;

/// For the devices of one kind.
#[derive(Default)]
pub struct Verdicts(Mutex<BTreeMap<(usize, String), Result<()>>>);

impl Verdicts {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// A device is checked once, unless memory was short.
    pub fn of(&self, device: &Device, check: impl FnOnce() -> Result<()>) -> Result<()> {
        self.of_case(device, String::new(), check)
    }

    /// Likewise, once for each `case`.
    pub fn of_case(&self, device: &Device, case: String, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let key = (device.index(), case);
        let mut verdicts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let verdict = verdicts.get(&key).cloned().unwrap_or_else(check);
        if !matches!(verdict, Err(Error::OutOfMemory(_))) {
            verdicts.insert(key, verdict.clone());
        }
        verdict
    }
}
