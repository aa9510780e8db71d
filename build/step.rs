//! Files and commands that are redone only when they are out of date.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Result;

/// Leaves a file that already holds `text` untouched, so that nothing made from it is out of date.
pub fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    Ok(fs::write(path, text).map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}

/// Makes sure that `folder` exists and that it holds only files whose stem is in `stems`.
pub fn keep_only(folder: &Path, stems: &[&str]) -> Result<()> {
    fs::create_dir_all(folder)?;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if !stems.iter().any(|stem| path.file_stem().is_some_and(|found| found == *stem)) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The prerequisites of a compiler's one-rule dependency file.
pub fn parse_depfile(text: &str) -> Vec<PathBuf> {
    let prerequisites = text.split_once(':').map_or("", |(_, rest)| rest).replace("\\\n", " ").replace("\\ ", "\0");
    prerequisites.split_whitespace().map(|word| word.replace('\0', " ").into()).collect()
}

/// The record of a command that succeeded: its text is the recipe, and its time is when the command started, so an
/// input that was edited while the command ran counts as newer.
pub struct Stamp {
    pub path: PathBuf,
    pub recipe: String,
}

impl Stamp {
    pub fn is_current(&self, output: &Path, inputs: impl IntoIterator<Item = PathBuf>) -> bool {
        let modified = |path: &Path| fs::metadata(path).and_then(|data| data.modified());
        let Ok(started) = modified(&self.path) else { return false };
        output.exists()
            && fs::read_to_string(&self.path).is_ok_and(|recipe| recipe == self.recipe)
            && inputs.into_iter().all(|input| modified(&input).is_ok_and(|time| time <= started))
    }

    /// Does `work`, and leaves a stamp only if all of it succeeds.
    pub fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let pending = self.path.with_extension("pending");
        remove_if_present(&self.path)?;
        fs::write(&pending, &self.recipe)?;
        work()?;
        Ok(fs::rename(pending, &self.path)?)
    }
}

pub fn execute(command: &mut Command) -> Result<()> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !output.status.success() {
        return Err(format!("{command:?} failed ({}):\n{said}", output.status).into());
    }
    eprint!("{said}");
    Ok(())
}
