//! Generates, compiles and links `libnibble_cuda.so`.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::process::Command;

use super::folder::{EXPORTS_FLAG, Folder, Source};
use super::options::SM90A_FLAG;
use super::toolchain::Toolchain;
use super::variants::Unit;
use super::{Result, jobs};

const FLAGS: &str = "-std=c++17 -O3 --expt-relaxed-constexpr -Xcompiler -fPIC,-fvisibility=hidden \
                     -Xfatbin=-compress-all -Ikernels/include -Ikernels/cuda -Icutlass";

/// ccache's usual key is the preprocessed text for one architecture, so it would miss an edit to code that only
/// another compiles. In depend mode the key is the content of every file that any of them read.
const CCACHE_SETTINGS: [(&str, &str); 3] =
    [("CCACHE_DEPEND", "1"), ("CCACHE_DIRECT", "1"), ("CCACHE_COMPILERCHECK", "content")];

/// The families whose units take longest to compile, slowest first.
const SLOW_FAMILIES: [&str; 2] = ["float_", "hopper_"];

pub struct Build {
    pub toolchain: Toolchain,
    /// nvcc's flags.
    pub architectures: Vec<String>,
    pub units: Vec<Unit>,
    /// The checkout's `kernels` folder.
    pub kernels: PathBuf,
    /// Holds the generated sources and the objects.
    pub folder: PathBuf,
    pub library: PathBuf,
}

impl Build {
    pub fn run(&self, jobs: &jobserver::Client) -> Result<()> {
        let folder = Folder(&self.folder);
        folder.symlink("kernels", &self.kernels)?;
        folder.symlink("cutlass", &self.toolchain.cutlass)?;
        // The slowest units come first, so that no long one is left to run alone at the end.
        let mut units = Vec::from_iter(self.units.iter().map(|unit| (&*unit.file_name, &*unit.text)));
        units.sort_by_key(|(name, text)| Reverse((SLOW_FAMILIES.map(|family| name.starts_with(family)), text.len())));
        let sources = folder.sources(&units, "kernels/cuda", ".cu")?;
        jobs::for_each(jobs, &sources, |source| self.compile(source))?;

        let mut command = Command::new(&self.toolchain.nvcc);
        command.args(["-shared", "--no-device-link", "-cudart=static"]);
        command.args(["-Xlinker", &format!("{EXPORTS_FLAG},--no-undefined")]);
        // nvcc looks in lib64, and its Python packages have only lib.
        command.arg("-L").arg(self.toolchain.nvcc.with_file_name("../lib"));
        folder.link(&sources, &mut [command], &self.library)
    }

    fn compile(&self, source: &Source) -> Result<()> {
        let Toolchain { nvcc, cutlass, cache, identity } = &self.toolchain;
        let needs_sm90a = self.units.iter().any(|unit| unit.needs_sm90a && source.path.ends_with(&unit.file_name));
        let mut flags = Vec::from_iter(FLAGS.split_whitespace().map(str::to_owned));
        flags.extend(if needs_sm90a { vec![SM90A_FLAG.to_owned()] } else { self.architectures.clone() });
        if source.path.ends_with("library.cu") {
            // nvcc's own macro does not tell machine code from PTX, and nvcc would split the value at commas.
            let names = Vec::from_iter(self.architectures.iter().filter_map(|flag| flag.rsplit('=').next()));
            flags.push(format!("-DNIBBLE_ARCHITECTURES={}", names.join("+")));
        }
        // No source reads the macro; it puts the toolchain's identity into the cache's key.
        flags.push(format!("-DNIBBLE_TOOLCHAIN={identity}"));
        let mut command = Command::new(cache.as_ref().unwrap_or(nvcc));
        command.args(cache.as_ref().map(|_| nvcc)).envs(CCACHE_SETTINGS).args(&flags);
        Folder(&self.folder).compile(source, command, format!("{:?}", (nvcc, cutlass, &self.kernels, flags)))
    }
}
