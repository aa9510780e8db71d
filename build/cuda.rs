//! Generates, compiles and links `libnibble_cuda.so`.

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;

use super::ninja::{EXPORTS_FLAG, Ninja, words};
use super::options::SM90A_FLAG;
use super::toolchain::Toolchain;
use super::variants::Unit;

pub const LIBRARY: &str = "libnibble_cuda.so";

const FLAGS: &str = "--expt-relaxed-constexpr -Xcompiler -fvisibility=hidden -Xfatbin=-compress-all \
                     -Ikernels/include -Ikernels/cuda -Icutlass";

/// ccache's usual key is the preprocessed text for one architecture, so it would miss an edit to code that only
/// another compiles. In depend mode the key is the content of every file that any of them read.
const CCACHE_SETTINGS: &str = "env CCACHE_DEPEND=1 CCACHE_DIRECT=1 CCACHE_COMPILERCHECK=content";

/// The families whose units take longest to compile, slowest first.
const SLOW_FAMILIES: [&str; 2] = ["float_", "hopper_"];

pub struct Build {
    pub toolchain: Toolchain,
    /// nvcc's flags.
    pub architectures: Vec<String>,
    pub units: Vec<Unit>,
    /// The checkout's `kernels` folder.
    pub kernels: PathBuf,
    /// Gets the library and its work folder.
    pub profile: PathBuf,
}

impl Build {
    pub fn run(&self, jobs: &str) -> Result<()> {
        let mut ninja = Ninja::new(self.profile.join("nibble-cuda"))?;
        ninja.symlink("kernels", &self.kernels)?;
        ninja.symlink("cutlass", &self.toolchain.cutlass)?;

        // The slowest units come first, so that no long one is left to run alone at the end.
        let mut units = Vec::from_iter(&self.units);
        units.sort_by_key(|unit| {
            Reverse((SLOW_FAMILIES.map(|family| unit.file_name.starts_with(family)), unit.text.len()))
        });
        let mut objects = Vec::new();
        for unit in units {
            let source = ninja.generate(&unit.file_name, &unit.text)?;
            objects.push(ninja.compile(&self.compiler(&source, unit.needs_sm90a), &source, "objects")?);
        }
        for source in ninja.sources_in("kernels/cuda", ".cu")? {
            objects.push(ninja.compile(&self.compiler(&source, false), &source, "objects")?);
        }
        ninja.link(&self.linker(), &objects, &[], LIBRARY)?;
        ninja.run(jobs)
    }

    fn compiler(&self, source: &str, needs_sm90a: bool) -> Vec<String> {
        let Toolchain { nvcc, flags, cache, identity, .. } = &self.toolchain;
        let mut command = words(CCACHE_SETTINGS);
        command.extend(cache.iter().chain([nvcc]).map(|program| program.display().to_string()));
        command.extend(flags.iter().cloned().chain(words(FLAGS)));
        command.extend(if needs_sm90a { words(SM90A_FLAG) } else { self.architectures.clone() });
        if source.ends_with("/library.cu") {
            // nvcc's own macro does not tell machine code from PTX, and nvcc would split the value at commas.
            let names = Vec::from_iter(self.architectures.iter().filter_map(|flag| flag.rsplit('=').next()));
            command.push(format!("-DNIBBLE_ARCHITECTURES={}", names.join("+")));
        }
        // No source reads the macro; it puts the toolchain's identity into the cache's key.
        command.push(format!("-DNIBBLE_TOOLCHAIN={identity}"));
        command
    }

    fn linker(&self) -> Vec<String> {
        let Toolchain { nvcc, flags, .. } = &self.toolchain;
        let mut command = vec![nvcc.display().to_string()];
        command.extend(flags.iter().cloned());
        command.extend(words("-shared --no-device-link -cudart=static -Xlinker"));
        command.push(format!("{EXPORTS_FLAG},--no-undefined"));
        // nvcc looks in lib64, and its Python packages have only lib.
        command.push(format!("-L{}", nvcc.with_file_name("../lib").display()));
        command
    }
}
