//! The build script: decides which kernel libraries to build, and tells Cargo when to ask again.
//!
//! This file is also the root of a test target, since Cargo runs no tests of a build script.

mod cuda;
mod jobs;
mod options;
mod step;
#[cfg(test)]
mod tests;
mod toolchain;
#[allow(dead_code, reason = "the planner uses the rest")]
#[path = "../kernels/cuda/variants.rs"]
mod variants;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use options::Want;
use toolchain::Toolchain;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn run() -> Result<()> {
    let started = SystemTime::now();
    let jobs = jobs::from_cargo()?;
    watch(Path::new("build.rs"));
    // A device's stream and memory pool live in statics, which unloading the plugin would leak.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    let Some(toolchain) = cuda_toolchain()? else { return Ok(()) };

    let profile = profile_folder()?;
    let architectures = options::architecture_flags(setting("NIBBLE_CUDA_ARCHS").as_deref())?;
    let variants = options::variants_for(&architectures);
    let build = cuda::Build {
        toolchain,
        architectures,
        units: variants::units(&variants, options::split(setting("NIBBLE_CUDA_SPLIT").as_deref())?),
        kernels: env::current_dir()?.join("kernels"),
        // Not `OUT_DIR`: building and testing may each get their own, and would each compile everything.
        folder: profile.join("nibble-cuda"),
        library: profile.join("libnibble_cuda.so"),
    };
    for path in [&build.kernels, &build.toolchain.nvcc, &build.toolchain.cutlass, &build.library] {
        watch(path);
    }
    build.run(&jobs)?;
    // The library is watched so that it comes back if deleted. Cargo would take a time within this run for an edit.
    fs::File::open(&build.library)?.set_modified(started - Duration::from_secs(5))?;
    Ok(())
}

/// `None` if CUDA is not to be built.
fn cuda_toolchain() -> Result<Option<Toolchain>> {
    match options::cuda_wanted(setting("NIBBLE_BACKENDS").as_deref())? {
        Want::Yes => Ok(Some(Toolchain::find().map_err(|error| format!("cannot build the CUDA back end: {error}"))?)),
        Want::IfUsable if toolchain::has_driver() => Ok(Toolchain::find()
            .inspect_err(|error| println!("cargo::warning=found an NVIDIA driver, but building without CUDA: {error}"))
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
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let profile = out.ancestors().find(|folder| folder.ends_with("build")).and_then(Path::parent);
    Ok(profile.ok_or_else(|| format!("cannot tell the profile's folder from {}", out.display()))?.to_owned())
}
