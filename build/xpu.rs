//! Generates, compiles and links `libnibble_xpu.so`, and from the same sources `libnibble_xpu_emulator.so`.

use std::path::PathBuf;

use anyhow::Result;

use super::ninja::{EXPORTS_FLAG, Ninja, words};
use super::toolchain::Dpcpp;
use super::xpu_variants;

const FOLDER: &str = "nibble-xpu";
const MACHINE_CODE: &str = "machine_code.o";
const FLAGS: &str = "-fsycl -fno-sycl-instrument-device-code -fp-model=precise";
/// Every source is compiled once, to SPIR-V's form of LLVM. The link makes machine code from that.
const COMPILE_FLAGS: &str = "-fvisibility=hidden -fsycl-targets=spir64 -fno-sycl-id-queries-fit-in-int -Wall \
                             -DCUTLASS_ENABLE_SYCL -DSYCL_INTEL_TARGET -Ikernels/include -Ikernels/xpu";
const DEVICE_LINK_FLAGS: &str = "-fsycl-device-code-split=per_kernel -Xspirv-translator \
    -spirv-ext=+SPV_INTEL_split_barrier,+SPV_INTEL_2d_block_io,+SPV_INTEL_subgroup_matrix_multiply_accumulate";

pub struct Build {
    pub toolchain: Dpcpp,
    /// As ocloc names them.
    pub devices: String,
    /// The checkout's `kernels` folder.
    pub kernels: PathBuf,
    /// Gets the libraries and their work folder.
    pub profile: PathBuf,
}

/// One of the two libraries.
struct Library {
    file: &'static str,
    /// The folder of `kernels/xpu` that goes before SYCL-TLA on the include path.
    platform: &'static str,
    optimization: u32,
}

const HARDWARE: Library = Library { file: "libnibble_xpu.so", platform: "hardware", optimization: 3 };
const EMULATOR: Library = Library { file: "libnibble_xpu_emulator.so", platform: "emulator", optimization: 1 };
pub const LIBRARIES: [&str; 2] = [HARDWARE.file, EMULATOR.file];

impl Build {
    pub fn run(&self, jobs: &str) -> Result<()> {
        let mut ninja = Ninja::new(self.profile.join(FOLDER))?;
        ninja.symlink("kernels", &self.kernels)?;
        ninja.symlink("sycl-tla", &self.toolchain.sycl_tla)?;
        ninja.symlink("dpcpp", &self.toolchain.home)?;
        let mut sources = ninja.sources_in("kernels/xpu", ".cpp")?;
        for (name, text) in xpu_variants::units() {
            sources.push(ninja.generate(&name, &text)?);
        }
        for library in [HARDWARE, EMULATOR] {
            self.add_library(&mut ninja, &library, &sources)?;
        }
        ninja.run(jobs)
    }

    fn add_library(&self, ninja: &mut Ninja, library: &Library, sources: &[String]) -> Result<()> {
        let compiler = format!("{COMPILE_FLAGS} -Ikernels/xpu/{} -isystem sycl-tla", library.platform);
        let compiler = self.icpx(library, &compiler)?;
        let compile = |source: &String| ninja.compile(&compiler, source, library.platform);
        let objects: Vec<_> = sources.iter().map(compile).collect::<Result<_>>()?;

        let mut linker = self.icpx(library, DEVICE_LINK_FLAGS)?;
        linker.extend(words("-shared -static-intel -fsycl-targets=spir64"));
        linker.push(format!("-Wl,{EXPORTS_FLAG},--no-undefined"));
        // The SYCL runtime is the toolchain's in a checkout, and in a wheel that of the Python environment.
        linker.push(format!("-Wl,-rpath,$ORIGIN/{FOLDER}/dpcpp/lib:$ORIGIN/../../.."));
        let Some(ocloc) = self.toolchain.ocloc.as_ref().filter(|_| library.file == HARDWARE.file) else {
            return ninja.link(&linker, &objects, &[], library.file);
        };
        ninja.symlink("ocloc", ocloc)?;
        ninja.combine(&self.machine_code_linker()?, &objects, MACHINE_CODE)?;
        linker.push(format!("-Wl,{MACHINE_CODE}"));
        ninja.link(&linker, &objects, &[MACHINE_CODE], library.file)
    }

    /// A step of its own, because one link makes only one target from objects that were compiled for another.
    fn machine_code_linker(&self) -> Result<Vec<String>> {
        // The compiler finds ocloc on the path.
        let mut command = ["sh", "-c", "PATH=$PWD:$PATH exec \"$@\"", "sh"].map(str::to_owned).to_vec();
        command.extend(self.icpx(&HARDWARE, DEVICE_LINK_FLAGS)?);
        command.extend(words("-fsycl-link -fsycl-force-target=spir64 -fsycl-targets=spir64_gen -Xsycl-target-backend"));
        command.push(format!("-device {}", self.devices));
        Ok(command)
    }

    fn icpx(&self, library: &Library, flags: &str) -> Result<Vec<String>> {
        let icpx = self.toolchain.home.join("bin/icpx");
        let mut command = vec![icpx.display().to_string()];
        command.extend(super::toolchain::flags(cc::Build::new().compiler(icpx).opt_level(library.optimization))?);
        command.extend(words(FLAGS));
        command.extend(words(flags));
        Ok(command)
    }
}
