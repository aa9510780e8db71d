//! Custom-op domains. Sessions borrow one and never say when they are done with it, so each runtime gets one for good.

use std::sync::{Mutex, PoisonError};

use super::{Api, c_string, fetch, sys};
use crate::error::Result;

pub struct Domain {
    name: &'static str,
    /// The addresses of each runtime's table and of its domain.
    created: Mutex<Vec<(usize, usize)>>,
}

impl Domain {
    pub const fn named(name: &'static str) -> Self {
        Self { name, created: Mutex::new(Vec::new()) }
    }

    /// That of `api`'s runtime. The first time, `fill` adds its operators.
    pub fn of(
        &self,
        api: Api,
        fill: impl FnOnce(*mut sys::OrtCustomOpDomain) -> Result<()>,
    ) -> Result<*mut sys::OrtCustomOpDomain> {
        let mut created = self.created.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, domain)) = created.iter().find(|&&(runtime, _)| runtime == api.table.addr()) {
            return Ok(domain as *mut sys::OrtCustomOpDomain);
        }
        // SAFETY: the name is copied.
        let domain = unsafe { fetch!(api, CreateCustomOpDomain(c_string(self.name).as_ptr())) }?;
        fill(domain)?;
        created.push((api.table.addr(), domain.expose_provenance()));
        Ok(domain)
    }
}
