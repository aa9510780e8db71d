//! The custom-op library: our kernels in place of those of the runtime's own CPU and CUDA providers.
//!
//! Every `extern "C"` function here is called only by the runtime, under the contract of the table that holds it.
#![allow(unsafe_code)]

mod definition;
mod kernel;
mod optimizers;
mod shape;

use std::sync::{Mutex, PoisonError};

use definition::{Definition, Host};

use crate::error::Result;
use crate::ops::Op;
use crate::ort::{Api, c_string, call, export, fetch, sys};

/// The newest release whose schemas we have read. A later one may have attributes that we cannot ask for by name.
const NEWEST_KNOWN_RELEASE: u32 = 32;

/// # Safety
/// `options` is live.
pub unsafe fn register(api: Api, options: *mut sys::OrtSessionOptions) -> Result<()> {
    // Sessions borrow a domain and never say when they are done with it, so each runtime gets one for good.
    static DOMAINS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    let domain = match domains.iter().find(|&&(runtime, _)| runtime == api.table.addr()) {
        Some(&(_, domain)) => domain as *mut sys::OrtCustomOpDomain,
        None => {
            let domain = create_domain(api)?;
            domains.push((api.table.addr(), domain.expose_provenance()));
            domain
        }
    };
    // SAFETY: the caller's promise.
    unsafe {
        optimizers::disable_those_that_add_the_domain(api, options)?;
        call!(api, AddCustomOpDomain(options, domain))
    }
}

fn create_domain(api: Api) -> Result<*mut sys::OrtCustomOpDomain> {
    let has_cuda = api.has_provider(Host::Cuda.name())?;
    let hosts: &[Host] = if has_cuda { &[Host::Cpu, Host::Cuda] } else { &[Host::Cpu] };
    // SAFETY: the name is copied, and the definitions are never released.
    unsafe {
        let domain = fetch!(api, CreateCustomOpDomain(c_string(Op::DOMAIN).as_ptr()))?;
        for op in Op::QUANTIZED {
            for definition in Definition::all(api, op, hosts) {
                call!(api, CustomOpDomain_Add(domain, export(definition)))?;
            }
        }
        Ok(domain)
    }
}
