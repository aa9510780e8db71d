//! The build script: decides which kernel libraries to build, and tells Cargo when to ask again.
//!
//! This file is also the root of a test target, since Cargo runs no tests of a build script.

mod cuda;
mod ninja;
mod options;
#[cfg(test)]
mod tests;
mod toolchain;
#[allow(dead_code, reason = "the planner uses the rest")]
#[path = "../kernels/cuda/variants.rs"]
mod variants;
mod xpu;
#[allow(dead_code, reason = "the planner uses the rest")]
#[path = "../kernels/xpu/variants.rs"]
mod xpu_variants;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use anyhow::{Context, Result};
use options::Want;
use toolchain::{Dpcpp, Toolchain};

pub fn run() -> Result<()> {
    let started = SystemTime::now();
    let jobs = env::var("NUM_JOBS")?;
    watch(Path::new("build.rs"));
    // A device's stream and memory pool live in statics, which unloading the plugin would leak.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    let mut libraries = Vec::new();
    if let Some(toolchain) = toolchain_if_wanted("cuda", "libcuda.so.1", Toolchain::find)? {
        build_cuda(toolchain, &jobs)?;
        libraries.push(cuda::LIBRARY);
    }
    if let Some(toolchain) = toolchain_if_wanted("xpu", "libze_intel_gpu.so.1", Dpcpp::find)? {
        build_xpu(toolchain, &jobs)?;
        libraries.extend(xpu::LIBRARIES);
    }
    // A library is watched so that it comes back if deleted. Cargo would take a time within this run for an edit.
    for library in libraries {
        let library = profile_folder()?.join(library);
        watch(&library);
        fs::File::open(library)?.set_modified(started - Duration::from_secs(5))?;
    }
    Ok(())
}

fn build_cuda(toolchain: Toolchain, jobs: &str) -> Result<()> {
    let architectures = options::architecture_flags(setting("NIBBLE_CUDA_ARCHS").as_deref())?;
    let variants = options::variants_for(&architectures);
    let build = cuda::Build {
        toolchain,
        architectures,
        units: variants::units(&variants, options::split(setting("NIBBLE_CUDA_SPLIT").as_deref())?),
        kernels: env::current_dir()?.join("kernels"),
        // Not `OUT_DIR`: building and testing may each get their own, and would each compile everything.
        profile: profile_folder()?,
    };
    for path in [&build.kernels, &build.toolchain.nvcc, &build.toolchain.cutlass] {
        watch(path);
    }
    build.run(jobs)
}

fn build_xpu(toolchain: Dpcpp, jobs: &str) -> Result<()> {
    let devices = setting("NIBBLE_XPU_ARCHS").unwrap_or("bmg-g21,pvc".into());
    let build =
        xpu::Build { toolchain, devices, kernels: env::current_dir()?.join("kernels"), profile: profile_folder()? };
    for path in [&build.kernels, &build.toolchain.sycl_tla] {
        watch(path);
    }
    build.run(jobs)
}

/// `None` if `backend` is not to be built.
fn toolchain_if_wanted<T>(backend: &str, driver: &str, find: fn() -> Result<T>) -> Result<Option<T>> {
    let name = backend.to_uppercase();
    match options::wanted(backend, setting("NIBBLE_BACKENDS").as_deref())? {
        Want::Yes => Ok(Some(find().context(format!("cannot build the {name} back end"))?)),
        Want::IfUsable if toolchain::has_driver(driver) => Ok(find()
            .inspect_err(|error| println!("cargo::warning=found {driver}, but building without {name}: {error:#}"))
            .ok()),
        Want::IfUsable | Want::No => Ok(None),
    }
}

/// An environment variable on which the build depends. An empty one counts as unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

/// Where Cargo puts the plugin, such as `target/release`.
fn profile_folder() -> Result<PathBuf> {
    let out = PathBuf::from(env::var_os("OUT_DIR").context("OUT_DIR is not set")?);
    let profile = out.ancestors().find(|folder| folder.ends_with("build")).and_then(Path::parent);
    Ok(profile.with_context(|| format!("cannot tell the profile's folder from {}", out.display()))?.to_owned())
}
