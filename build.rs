//! Builds the GPU kernel libraries beside the plugin. See `docs/building.md`.

#[path = "build/mod.rs"]
mod script;

fn main() -> anyhow::Result<()> {
    script::run()
}
