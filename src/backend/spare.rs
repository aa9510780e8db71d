//! Scratch that a back end adds to plans as it compiles them. Plans that never run together share it.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::{Backend, Buffer};
use crate::error::Result;

/// The latest buffer, which lives as long as a plan has it, and its size.
#[derive(Default)]
pub struct Spare(RefCell<Option<(Weak<dyn Buffer>, usize)>>);

impl Spare {
    /// At least `bytes`, which hold anything when a launch starts.
    pub fn take(&self, backend: &dyn Backend, bytes: usize) -> Result<Arc<dyn Buffer>> {
        let mut latest = self.0.borrow_mut();
        let size = match latest.as_ref().and_then(|(buffer, size)| Some((buffer.upgrade()?, *size))) {
            Some((buffer, size)) if size >= bytes => return Ok(buffer),
            // An outgrown one stays with its plans, so there must be few.
            Some((_, size)) => bytes.max(size + size / 2),
            None => bytes,
        };
        let buffer = Arc::from(backend.allocate(size)?);
        *latest = Some((Arc::downgrade(&buffer), size));
        Ok(buffer)
    }
}
