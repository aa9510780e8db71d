//! Finds the GPUs' compilers and headers, and a compiler cache.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::setting;

const ADVICE: &str = "`make build` installs it; NIBBLE_BACKENDS=cpu builds without it";

pub struct Toolchain {
    pub nvcc: PathBuf,
    /// The language, the optimization and the host compiler.
    pub flags: Vec<String>,
    pub cutlass: PathBuf,
    /// ccache or sccache.
    pub cache: Option<PathBuf>,
    /// Changes with whatever changes nvcc's output but is not on its command line.
    pub identity: u64,
}

impl Toolchain {
    pub fn find() -> Result<Self> {
        let (nvcc, cutlass) = match (find_nvcc(), find_cutlass()) {
            (Err(first), Err(second)) => bail!("{first}; {second} ({ADVICE})"),
            (Err(missing), _) | (_, Err(missing)) => bail!("{missing} ({ADVICE})"),
            (Ok(nvcc), Ok(cutlass)) => (nvcc, cutlass),
        };
        let version = Command::new(&nvcc).arg("--version").output();
        let version = version.with_context(|| format!("cannot run {}", nvcc.display()))?.stdout;
        let mut hasher = DefaultHasher::new();
        (version, ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"].map(setting)).hash(&mut hasher);
        Ok(Self {
            flags: flags(cc::Build::new().cuda(true).env("NVCC", &nvcc).opt_level(3))?,
            nvcc,
            cutlass,
            cache: on_path("ccache").or_else(|| on_path("sccache")),
            identity: hasher.finish(),
        })
    }
}

/// For C++17 in a shared library, on Cargo's target, with the user's `CXX` and `CXXFLAGS`.
pub fn flags(build: &mut cc::Build) -> Result<Vec<String>> {
    build.cpp(true).std("c++17").pic(true).debug(false).warnings(false).inherit_rustflags(false).cargo_warnings(false);
    Ok(build.try_get_compiler()?.args().iter().map(|flag| flag.to_string_lossy().into_owned()).collect())
}

/// What builds the Intel kernels.
pub struct Dpcpp {
    pub home: PathBuf,
    pub sycl_tla: PathBuf,
    /// Without it, the library holds SPIR-V alone.
    pub ocloc: Option<PathBuf>,
}

impl Dpcpp {
    pub fn find() -> Result<Self> {
        let given = |name, what, file| {
            let folder = setting(name).with_context(|| format!("{name} is not set to {what}"));
            folder
                .and_then(|folder| holding(name, &folder, file))
                .context("`NIBBLE_BACKENDS=xpu make build` installs the tools")
        };
        let ocloc = match setting("NIBBLE_OCLOC").as_deref() {
            Some("none") => None,
            Some(path) => Some(Path::new(path).canonicalize().context("NIBBLE_OCLOC")?),
            None => on_path("ocloc"),
        };
        Ok(Self {
            home: given("NIBBLE_DPCPP_HOME", "Intel's DPC++ compiler", "bin/icpx")?,
            sycl_tla: given("NIBBLE_SYCL_TLA_INCLUDE", "SYCL-TLA's headers", "cute/arch/mma_xe.hpp")?,
            ocloc,
        })
    }
}

fn find_nvcc() -> Result<PathBuf> {
    let home = ["NIBBLE_CUDA_HOME", "CUDA_HOME"].into_iter().find_map(|name| Some((name, setting(name)?)));
    let nvcc = match home {
        Some((name, home)) => holding(name, &home, "bin/nvcc")?.join("bin/nvcc"),
        None => on_path("nvcc").context("nvcc is not on PATH, and NIBBLE_CUDA_HOME is not set")?,
    };
    // nvcc looks for the rest of the toolkit beside the path by which it was called.
    Ok(nvcc.canonicalize()?)
}

fn find_cutlass() -> Result<PathBuf> {
    const NAME: &str = "NIBBLE_CUTLASS_INCLUDE";
    holding(NAME, &setting(NAME).context(format!("{NAME} is not set to CUTLASS's headers"))?, "cutlass/cutlass.h")
}

/// The absolute path of `folder`, which the variable `name` gave, if it has `file`.
fn holding(name: &str, folder: &str, file: &str) -> Result<PathBuf> {
    ensure!(Path::new(folder).join(file).is_file(), "{name} is {folder}, which has no {file}");
    Ok(Path::new(folder).canonicalize()?)
}

fn on_path(program: &str) -> Option<PathBuf> {
    let found = env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file());
    std::path::absolute(found?).ok()
}

#[allow(unsafe_code)]
pub fn has_driver(library: &str) -> bool {
    // SAFETY: the driver's initializers have no preconditions, and it is never unloaded.
    unsafe { libloading::Library::new(library) }.map(std::mem::forget).is_ok()
}
