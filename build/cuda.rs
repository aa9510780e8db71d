//! Generates, compiles and links `libnibble_cuda.so`.
//!
//! Compilers run in the work folder and reach the sources through links in it. Their command lines therefore hold no
//! path of the checkout, and a compiler cache hits across clones.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::options::SM90A_FLAG;
use super::step::{Stamp, execute, keep_only, parse_depfile, remove_if_present, write_if_changed};
use super::toolchain::Toolchain;
use super::variants::Unit;
use super::{Result, jobs};

const FLAGS: &str = "-std=c++17 -O3 --expt-relaxed-constexpr -Xcompiler -fPIC,-fvisibility=hidden \
                     -Xfatbin=-compress-all -Ikernels/include -Ikernels/cuda -Icutlass";

/// Hides the static CUDA runtime, which must not mix with the one that ORT's CUDA provider loads.
const EXPORTS: &str = "{ global: nibble_*; local: *; };\n";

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

/// Paths are relative to the work folder.
struct Source {
    path: PathBuf,
    /// Of the object and of the files beside it.
    stem: String,
    needs_sm90a: bool,
}

impl Source {
    fn product(&self, extension: &str) -> String {
        format!("objects/{}.{extension}", self.stem)
    }
}

impl Build {
    pub fn run(&self, jobs: &jobserver::Client) -> Result<()> {
        fs::create_dir_all(&self.folder)?;
        self.link_folder("kernels", &self.kernels)?;
        self.link_folder("cutlass", &self.toolchain.cutlass)?;
        let sources: Vec<_> = self.generate()?.into_iter().chain(self.written_sources()?).collect();
        keep_only(&self.folder.join("objects"), &Vec::from_iter(sources.iter().map(|source| &*source.stem)))?;
        jobs::for_each(jobs, &sources, |source| self.compile(source))?;
        self.link(&sources)
    }

    fn link_folder(&self, name: &str, target: &Path) -> Result<()> {
        let link = self.folder.join(name);
        remove_if_present(&link)?;
        Ok(std::os::unix::fs::symlink(target, link)?)
    }

    /// The slowest units come first, so that no long one is left to run alone at the end.
    fn generate(&self) -> Result<Vec<Source>> {
        let folder = Path::new("generated");
        let mut units: Vec<_> = self.units.iter().map(|unit| (unit.file_name.trim_end_matches(".cu"), unit)).collect();
        units.sort_by_key(|(stem, unit)| Reverse((SLOW_FAMILIES.map(|name| stem.starts_with(name)), unit.text.len())));
        keep_only(&self.folder.join(folder), &Vec::from_iter(units.iter().map(|(stem, _)| *stem)))?;
        let write = |(stem, unit): (&str, &Unit)| {
            let path = folder.join(&unit.file_name);
            write_if_changed(&self.folder.join(&path), &unit.text)?;
            Ok(Source { path, stem: format!("generated_{stem}"), needs_sm90a: unit.needs_sm90a })
        };
        units.into_iter().map(write).collect()
    }

    fn written_sources(&self) -> Result<Vec<Source>> {
        let folder = Path::new("kernels/cuda");
        let mut sources = Vec::new();
        for entry in fs::read_dir(self.folder.join(folder))? {
            let name = entry?.file_name();
            // Editors keep their own files under names that start with a dot.
            if let Some(stem) = name.to_string_lossy().strip_suffix(".cu").filter(|stem| !stem.starts_with('.')) {
                sources.push(Source { path: folder.join(&name), stem: stem.to_owned(), needs_sm90a: false });
            }
        }
        sources.sort_by(|a, b| a.stem.cmp(&b.stem));
        Ok(sources)
    }

    fn compile(&self, source: &Source) -> Result<()> {
        let Toolchain { nvcc, cutlass, cache, identity } = &self.toolchain;
        let (object, depfile) = (source.product("o"), source.product("d"));
        let mut command = Command::new(cache.as_ref().unwrap_or(nvcc));
        command.args(cache.as_ref().map(|_| nvcc)).current_dir(&self.folder).envs(CCACHE_SETTINGS);
        let mut flags = Vec::from_iter(FLAGS.split_whitespace().map(str::to_owned));
        flags.extend(if source.needs_sm90a { vec![SM90A_FLAG.to_owned()] } else { self.architectures.clone() });
        // No source reads the macro; it puts the toolchain's identity into the cache's key.
        flags.push(format!("-DNIBBLE_TOOLCHAIN={identity}"));
        command.args(&flags).args(["-MD", "-MF", &depfile, "-o", &object, "-c"]).arg(&source.path);

        let recipe = format!("{:?}", (nvcc, cutlass, &self.kernels, flags));
        let stamp = Stamp { path: self.folder.join(source.product("stamp")), recipe };
        let inputs = parse_depfile(&fs::read_to_string(self.folder.join(depfile)).unwrap_or_default());
        if !inputs.is_empty() && stamp.is_current(&self.folder.join(object), inputs.iter().map(|i| self.folder.join(i)))
        {
            return Ok(());
        }
        // A cache may hand back an object with an old time, so the link cannot go by times.
        remove_if_present(&self.link_stamp())?;
        stamp.record(|| execute(&mut command))
    }

    fn link_stamp(&self) -> PathBuf {
        self.folder.join("link.stamp")
    }

    fn link(&self, sources: &[Source]) -> Result<()> {
        const LINKED: &str = "linked.so";
        let exports = self.folder.join("exports.map");
        write_if_changed(&exports, EXPORTS)?;
        let mut command = Command::new(&self.toolchain.nvcc);
        command.current_dir(&self.folder).args(["-shared", "--no-device-link", "-cudart=static", "-o", LINKED]);
        command.args(["-Xlinker", "--version-script=exports.map,--no-undefined"]);
        // nvcc looks in lib64, and its Python packages have only lib.
        command.arg("-L").arg(self.toolchain.nvcc.with_file_name("../lib"));
        command.args(sources.iter().map(|source| source.product("o")));

        let stamp = Stamp { path: self.link_stamp(), recipe: format!("{command:?}") };
        if stamp.is_current(&self.library, [exports]) {
            return Ok(());
        }
        stamp.record(|| {
            execute(&mut command)?;
            // Renamed into place, so that a process which has the old library loaded keeps it whole.
            Ok(fs::rename(self.folder.join(LINKED), &self.library)?)
        })
    }
}
