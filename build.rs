//! Builds the GPU kernel libraries beside the plugin. See `docs/building.md`.

#[path = "build/mod.rs"]
mod script;

fn main() -> std::process::ExitCode {
    let Err(error) = script::run() else { return std::process::ExitCode::SUCCESS };
    eprintln!("error: {error}");
    std::process::ExitCode::FAILURE
}
