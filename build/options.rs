//! Parses the build's environment variables. `None` is one that is not set.

use anyhow::{Result, bail};

use super::variants::{Split, VARIANTS, Variant};

/// sm_80's machine code also runs on sm_86, sm_87 and sm_89, and the driver compiles its PTX for newer GPUs.
const DEFAULT_ARCHITECTURES: &str = "sm_80,sm_90a,compute_80";
const OLDEST_CAPABILITY: u32 = 80;
/// The only architecture flag of the units that need sm_90a.
pub const SM90A_FLAG: &str = "--generate-code=arch=compute_90a,code=sm_90a";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    No,
    IfUsable,
    Yes,
}

/// Whether the list `backends` asks for `backend`.
pub fn wanted(backend: &str, backends: Option<&str>) -> Result<Want> {
    backends.unwrap_or("auto").split(',').try_fold(Want::No, |want, name| {
        Ok(want.max(match name.trim() {
            "auto" => Want::IfUsable,
            name if name == "all" || name == backend => Want::Yes,
            "cpu" | "cuda" | "xpu" => Want::No,
            other => bail!("NIBBLE_BACKENDS: '{other}' is not one of auto, all, cpu, cuda and xpu"),
        }))
    })
}

pub fn split(value: Option<&str>) -> Result<Split> {
    match value {
        None | Some("tile") => Ok(Split::Tile),
        Some("type") => Ok(Split::Type),
        Some(other) => bail!("NIBBLE_CUDA_SPLIT: '{other}' is neither tile nor type"),
    }
}

/// nvcc's flags, sorted so that the order of the list does not cost a rebuild.
pub fn architecture_flags(list: Option<&str>) -> Result<Vec<String>> {
    let names = list.unwrap_or(DEFAULT_ARCHITECTURES).split(',');
    let mut flags = names.map(|name| architecture_flag(name.trim())).collect::<Result<Vec<_>>>()?;
    flags.sort();
    flags.dedup();
    Ok(flags)
}

/// The variants that a build with these architecture flags holds.
pub fn variants_for(flags: &[String]) -> Vec<Variant> {
    let has_sm90a = flags.iter().any(|flag| flag.ends_with("_90a"));
    VARIANTS.iter().copied().filter(|variant| has_sm90a || !variant.needs_sm90a()).collect()
}

/// In the long spelling: ccache takes `-gencode` for a debug option, and then puts the folder into its key.
fn architecture_flag(name: &str) -> Result<String> {
    let version = name.strip_prefix("sm_").or(name.strip_prefix("compute_")).unwrap_or_default();
    match version.strip_suffix(['a', 'f']).unwrap_or(version).parse() {
        Ok(OLDEST_CAPABILITY..) => Ok(format!("--generate-code=arch=compute_{version},code={name}")),
        Ok(_) => bail!("NIBBLE_CUDA_ARCHS: the kernels need sm_{OLDEST_CAPABILITY} or newer, not {name}"),
        Err(_) => bail!("NIBBLE_CUDA_ARCHS: '{name}' is not a name such as sm_90a or compute_80"),
    }
}
