//! Generates, compiles and links `libnibble_xpu.so`, and from the same sources `libnibble_xpu_emulator.so`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::folder::{EXPORTS_FLAG, Folder, Source};
use super::toolchain::Dpcpp;
use super::{Result, jobs, xpu_variants};

const FLAGS: &str = "-fsycl -fno-sycl-instrument-device-code -fp-model=precise";
/// Every source is compiled once, to SPIR-V's form of LLVM. The link makes machine code from that.
const COMPILE_FLAGS: &str = "-std=c++17 -fPIC -fvisibility=hidden -fsycl-targets=spir64 -fno-sycl-id-queries-fit-in-int \
                             -Wall -DCUTLASS_ENABLE_SYCL -DSYCL_INTEL_TARGET -Ikernels/include -Ikernels/xpu";
const DEVICE_LINK_FLAGS: &str = "-fsycl-device-code-split=per_kernel -Xspirv-translator \
    -spirv-ext=+SPV_INTEL_split_barrier,+SPV_INTEL_2d_block_io,+SPV_INTEL_subgroup_matrix_multiply_accumulate";

pub struct Build {
    pub toolchain: Dpcpp,
    /// As ocloc names them.
    pub devices: String,
    /// The checkout's `kernels` folder.
    pub kernels: PathBuf,
    /// Gets the libraries and their work folders.
    pub profile: PathBuf,
}

/// One of the two libraries.
struct Library {
    name: &'static str,
    /// The folder of `kernels/xpu` that goes before SYCL-TLA on the include path.
    platform: &'static str,
    optimization: &'static str,
}

const HARDWARE: Library = Library { name: "nibble_xpu", platform: "hardware", optimization: "-O3" };
const EMULATOR: Library = Library { name: "nibble_xpu_emulator", platform: "emulator", optimization: "-O1" };

struct Work {
    library: &'static Library,
    folder: PathBuf,
    sources: Vec<Source>,
}

impl Build {
    pub fn libraries(&self) -> [PathBuf; 2] {
        [&HARDWARE, &EMULATOR].map(|library| self.path(library))
    }

    fn path(&self, library: &Library) -> PathBuf {
        self.profile.join(format!("lib{}.so", library.name))
    }

    pub fn run(&self, jobs: &jobserver::Client) -> Result<()> {
        let works = [self.prepare(&HARDWARE)?, self.prepare(&EMULATOR)?];
        let sources = Vec::from_iter(works.iter().flat_map(|work| work.sources.iter().map(move |one| (work, one))));
        jobs::for_each(jobs, &sources, |(work, source)| self.compile(work, source))?;
        jobs::for_each(jobs, &works, |work| self.link(work))
    }

    fn prepare(&self, library: &'static Library) -> Result<Work> {
        let path = self.profile.join(library.name.replace('_', "-"));
        let (folder, units) = (Folder(&path), xpu_variants::units());
        folder.symlink("kernels", &self.kernels)?;
        folder.symlink("sycl-tla", &self.toolchain.sycl_tla)?;
        folder.symlink("dpcpp", &self.toolchain.home)?;
        let units = Vec::from_iter(units.iter().map(|(name, text)| (&**name, &**text)));
        Ok(Work { library, sources: folder.sources(&units, "kernels/xpu", ".cpp")?, folder: path })
    }

    fn icpx(&self, library: &Library, flags: &str) -> Command {
        let mut command = Command::new(self.toolchain.home.join("bin/icpx"));
        command.args(FLAGS.split_whitespace()).arg(library.optimization).args(flags.split_whitespace());
        command
    }

    fn compile(&self, work: &Work, source: &Source) -> Result<()> {
        let mut command = self.icpx(work.library, COMPILE_FLAGS);
        command.arg(format!("-Ikernels/xpu/{}", work.library.platform)).args(["-isystem", "sycl-tla"]);
        let recipe = format!("{:?}", (&command, &self.toolchain.sycl_tla, &self.kernels));
        Folder(&work.folder).compile(source, command, recipe)
    }

    fn link(&self, work: &Work) -> Result<()> {
        const MACHINE_CODE: &str = "machine_code.o";
        let (folder, mut commands) = (Folder(&work.folder), Vec::new());
        let mut link = self.icpx(work.library, DEVICE_LINK_FLAGS);
        link.args(["-shared", "-static-intel", "-fsycl-targets=spir64"]);
        link.arg(format!("-Wl,{EXPORTS_FLAG},--no-undefined"));
        // The SYCL runtime is the toolchain's in a checkout, and in a wheel that of the Python environment.
        let beside = Path::new(work.folder.file_name().unwrap_or_default()).display();
        link.arg(format!("-Wl,-rpath,$ORIGIN/{beside}/dpcpp/lib:$ORIGIN/../../.."));
        if let Some(ocloc) = self.toolchain.ocloc.as_ref().filter(|_| work.library.name == HARDWARE.name) {
            folder.symlink("ocloc", ocloc)?;
            let path = [work.folder.as_os_str(), &env::var_os("PATH").unwrap_or_default()].join(&OsString::from(":"));
            // A step of its own, because one link makes only one target from objects that were compiled for another.
            let mut ahead = self.icpx(work.library, DEVICE_LINK_FLAGS);
            ahead.args(["-fPIC", "-fsycl-link", "-fsycl-force-target=spir64", "-fsycl-targets=spir64_gen"]);
            ahead.args(["-Xsycl-target-backend", &format!("-device {}", self.devices), "-o", MACHINE_CODE]);
            ahead.env("PATH", path);
            commands.push(ahead);
            link.arg(format!("-Wl,{MACHINE_CODE}"));
        }
        commands.push(link);
        folder.link(&work.sources, &mut commands, &self.path(work.library))
    }
}
