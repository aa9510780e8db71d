//! The work folder of one kernel library: its generated sources, its objects and their link.
//!
//! Compilers run in it and reach the sources through links in it. Their command lines therefore hold no path of the
//! checkout, and a compiler cache hits across clones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Result;
use super::step::{Stamp, execute, keep_only, parse_depfile, remove_if_present, write_if_changed};

/// Hides a static runtime, which must not mix with the one that another library of the process loads.
const EXPORTS: &str = "{ global: nibble_*; local: *; };\n";
/// The linker's option for it.
pub const EXPORTS_FLAG: &str = "--version-script=exports.map";

pub struct Folder<'a>(pub &'a Path);

/// Paths are relative to the work folder.
pub struct Source {
    pub path: PathBuf,
    /// Of the object and of the files beside it.
    pub stem: String,
}

impl Source {
    fn product(&self, extension: &str) -> String {
        format!("objects/{}.{extension}", self.stem)
    }
}

fn stem(file_name: &str) -> &str {
    file_name.rsplit_once('.').map_or(file_name, |(stem, _)| stem)
}

impl Folder<'_> {
    pub fn symlink(&self, name: &str, target: &Path) -> Result<()> {
        fs::create_dir_all(self.0)?;
        let link = self.0.join(name);
        remove_if_present(&link)?;
        Ok(std::os::unix::fs::symlink(target, link)?)
    }

    /// Writes `units`, which are file names with their texts, and lists them before the sources in `written`. Whatever
    /// was made from any other source is removed.
    pub fn sources(&self, units: &[(&str, &str)], written: &str, extension: &str) -> Result<Vec<Source>> {
        let generated = Path::new("generated");
        keep_only(&self.0.join(generated), &Vec::from_iter(units.iter().map(|(name, _)| stem(name))))?;
        let mut sources = Vec::new();
        for (name, text) in units {
            let path = generated.join(name);
            write_if_changed(&self.0.join(&path), text)?;
            sources.push(Source { path, stem: format!("generated_{}", stem(name)) });
        }
        for entry in fs::read_dir(self.0.join(written))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            // Editors keep their own files under names that start with a dot.
            if name.ends_with(extension) && !name.starts_with('.') {
                sources.push(Source { path: Path::new(written).join(&name), stem: stem(&name).to_owned() });
            }
        }
        sources[units.len()..].sort_by(|a, b| a.stem.cmp(&b.stem));
        keep_only(&self.0.join("objects"), &Vec::from_iter(sources.iter().map(|source| &*source.stem)))?;
        Ok(sources)
    }

    /// Gives `command` its files and runs it, unless the object is from this `recipe` and newer than all that it read.
    pub fn compile(&self, source: &Source, mut command: Command, recipe: String) -> Result<()> {
        let (object, depfile) = (source.product("o"), source.product("d"));
        command.current_dir(self.0).args(["-MD", "-MF", &depfile, "-o", &object, "-c"]).arg(&source.path);
        let stamp = Stamp { path: self.0.join(source.product("stamp")), recipe };
        let inputs = parse_depfile(&fs::read_to_string(self.0.join(depfile)).unwrap_or_default());
        if !inputs.is_empty() && stamp.is_current(&self.0.join(object), inputs.iter().map(|input| self.0.join(input))) {
            return Ok(());
        }
        // A cache may hand back an object with an old time, so the link cannot go by times.
        remove_if_present(&self.link_stamp())?;
        stamp.record(|| execute(&mut command))
    }

    fn link_stamp(&self) -> PathBuf {
        self.0.join("link.stamp")
    }

    /// Gives the objects to each of `commands` and runs them, unless `library` is up to date. The last one makes it.
    pub fn link(&self, sources: &[Source], commands: &mut [Command], library: &Path) -> Result<()> {
        const LINKED: &str = "linked.so";
        let exports = self.0.join("exports.map");
        write_if_changed(&exports, EXPORTS)?;
        commands.last_mut().ok_or("nothing links the library")?.args(["-o", LINKED]);
        let mut recipe = String::new();
        for command in &mut *commands {
            command.current_dir(self.0).args(sources.iter().map(|source| source.product("o")));
            recipe += &format!("{:?}", (command.get_program(), command.get_args()));
        }
        let stamp = Stamp { path: self.link_stamp(), recipe };
        if stamp.is_current(library, [exports]) {
            return Ok(());
        }
        stamp.record(|| {
            commands.iter_mut().try_for_each(execute)?;
            // Renamed into place, so that a process which has the old library loaded keeps it whole.
            Ok(fs::rename(self.0.join(LINKED), library)?)
        })
    }
}
