//! The back ends, as the two adapters choose among them.

use crate::cpu;
use crate::error::{Error, Result};
use crate::gpu::{self, Device};
use crate::ops::Options;

/// The warning for a GPU's node that needs exact f32.
pub const ON_CPU: &str = "f32 nodes with accuracy_level=1 run on the CPU, since a GPU's tensor cores round f32; \
                          the option accuracy_level=0 keeps them on the GPU";

#[derive(Clone, Copy)]
pub enum Target {
    Cpu,
    Gpu(&'static Device),
}

/// As [`Options::parse`], and every forced variant must be one of this machine's.
pub fn parse_options(entries: &[(String, String)], prefixes: &[&str]) -> Result<Options> {
    let options = Options::parse(entries, prefixes)?;
    // The CPU's names come first, so that a session which names only those never starts a GPU driver.
    let is_known = |name| cpu::variant_names().contains(name) || variant_names().contains(name);
    if let Some(name) = options.variants.iter().find(|&name| !is_known(name)) {
        let known = variant_names().join(", ");
        return Err(Error::Invalid(format!("Nibble option variant: '{name}' is unknown; known values: {known}")));
    }
    Ok(options)
}

/// The variants and families of every device of this machine: one session may use several devices.
fn variant_names() -> Vec<String> {
    let mut names = cpu::variant_names();
    let gpus = [gpu::Kind::Cuda, gpu::Kind::Xpu].into_iter().flat_map(|kind| gpu::devices(kind).unwrap_or_default());
    for name in gpus.flat_map(|gpu| [gpu.family_names(), gpu.variant_names()].concat()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
