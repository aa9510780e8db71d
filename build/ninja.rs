//! The work folder of a kernel library, and the `build.ninja` in it. Ninja decides what is out of date.
//!
//! Compilers run in the folder and reach the sources through links in it. Their command lines therefore hold no path
//! of the checkout, and a compiler cache hits across clones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Hides a static runtime, which must not mix with the one that another library of the process loads.
const EXPORTS: &str = "{ global: nibble_*; local: *; };\n";
/// The linker's option for it.
pub const EXPORTS_FLAG: &str = "--version-script=exports.map";
/// A link is renamed into place, so that a process which has the old library loaded keeps it whole. The build script
/// backdates libraries for Cargo, so Ninja goes by a stamp.
const RULES: &str = "\
rule compile
  command = $compiler -MD -MF $out.d -o $out -c $in # $links
  depfile = $out.d
  deps = gcc
rule combine
  command = $linker -o $out $in
rule link
  command = $linker -o $out.so $in && mv $out.so $library && touch $out
";

pub struct Ninja {
    folder: PathBuf,
    /// Where the links point. They are part of each command, so that another toolchain compiles everything again.
    links: Vec<PathBuf>,
    edges: String,
}

impl Ninja {
    pub fn new(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(folder.join("generated"))?;
        write_if_changed(&folder.join("exports.map"), EXPORTS)?;
        Ok(Self { folder, links: Vec::new(), edges: String::new() })
    }

    pub fn symlink(&mut self, name: &str, target: &Path) -> Result<()> {
        let link = self.folder.join(name);
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        self.links.push(target.to_owned());
        Ok(std::os::unix::fs::symlink(target, link)?)
    }

    /// Writes a source, and gives its path.
    pub fn generate(&self, name: &str, text: &str) -> Result<String> {
        let path = format!("generated/{name}");
        write_if_changed(&self.folder.join(&path), text).map(|()| path)
    }

    pub fn sources_in(&self, folder: &str, extension: &str) -> Result<Vec<String>> {
        let mut sources = Vec::new();
        for entry in fs::read_dir(self.folder.join(folder))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            // Editors keep their own files under names that start with a dot.
            if name.ends_with(extension) && !name.starts_with('.') {
                sources.push(format!("{folder}/{name}"));
            }
        }
        sources.sort();
        Ok(sources)
    }

    /// Gives the object's path, which is in the folder `objects`.
    pub fn compile(&mut self, compiler: &[String], source: &str, objects: &str) -> Result<String> {
        let object = format!("{objects}/{source}.o");
        self.edges += &format!("build {object}: compile {source}\n  compiler = {}\n", shell(compiler)?);
        Ok(object)
    }

    /// Makes one object of several.
    pub fn combine(&mut self, linker: &[String], objects: &[String], output: &str) -> Result<()> {
        self.edges += &format!("build {output}: combine {}\n  linker = {}\n", objects.join(" "), shell(linker)?);
        Ok(())
    }

    /// Makes `library`, beside the work folder. `linker` names the `other_inputs` itself.
    pub fn link(&mut self, linker: &[String], objects: &[String], other_inputs: &[&str], library: &str) -> Result<()> {
        let stamp = format!("{library}.stamp");
        if !self.folder.with_file_name(library).exists() && self.folder.join(&stamp).exists() {
            fs::remove_file(self.folder.join(&stamp))?;
        }
        self.edges += &format!("build {stamp}: link {} | exports.map {}\n", objects.join(" "), other_inputs.join(" "));
        self.edges += &format!("  linker = {}\n  library = ../{library}\n", shell(linker)?);
        Ok(())
    }

    pub fn run(&self, jobs: &str) -> Result<()> {
        let links = Vec::from_iter(self.links.iter().map(|link| link.display().to_string()));
        fs::write(self.folder.join("build.ninja"), format!("links = {}\n{RULES}{}", shell(&links)?, self.edges))?;
        for arguments in [["-t", "cleandead"], ["-j", jobs]] {
            let output = Command::new("ninja").args(arguments).current_dir(&self.folder).output();
            let output = output.context("cannot run ninja (`make build` installs it)")?;
            let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            ensure!(output.status.success(), "ninja failed in {}:\n{said}", self.folder.display());
            eprint!("{said}");
        }
        Ok(())
    }
}

/// The words of `text`, as a command's.
pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// Quoted for the shell, and then for Ninja.
fn shell(words: &[String]) -> Result<String> {
    Ok(shlex::try_join(words.iter().map(String::as_str))?.replace('$', "$$"))
}

/// Leaves a file that already holds `text` untouched, so that nothing made from it is out of date.
fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
