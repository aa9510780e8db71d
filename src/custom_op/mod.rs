//! The custom-op library: our kernels in place of those of the runtime's own CPU and CUDA providers.
//!
//! Every `extern "C"` function here is called only by the runtime, under the contract of the table that holds it.
#![allow(unsafe_code)]

mod definition;
mod kernel;
mod optimizers;
mod shape;

use definition::{Definition, Host};

use crate::error::Result;
use crate::ops::Op;
use crate::ort::{Api, Domain, call, export, sys};

/// The newest release whose schemas we have read. A later one may have attributes that we cannot ask for by name.
const NEWEST_KNOWN_RELEASE: u32 = 32;

/// # Safety
/// `options` is live.
pub unsafe fn register(api: Api, options: *mut sys::OrtSessionOptions) -> Result<()> {
    static DOMAIN: Domain = Domain::named(Op::DOMAIN);
    let domain = DOMAIN.of(api, |domain| {
        let has_cuda = api.has_provider(Host::Cuda.name())?;
        let hosts: &[Host] = if has_cuda { &[Host::Cpu, Host::Cuda] } else { &[Host::Cpu] };
        for op in Op::QUANTIZED {
            for definition in Definition::all(api, op, hosts) {
                // SAFETY: the domain is live, and the definition is never released.
                unsafe { call!(api, CustomOpDomain_Add(domain, export(definition))) }?;
            }
        }
        Ok(())
    })?;
    // SAFETY: the caller's promise.
    unsafe {
        optimizers::disable_those_that_add_the_domain(api, options)?;
        call!(api, AddCustomOpDomain(options, domain))
    }
}
