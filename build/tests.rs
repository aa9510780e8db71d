//! The build script against a fake nvcc.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::cuda::{Build, LIBRARY};
use super::options::{Want, architecture_flags, split, variants_for, wanted};
use super::toolchain::Toolchain;
use super::variants::{Family, Split, Unit, Variant, units};
use super::xpu_variants;

fn unit(stem: &str, header: &str) -> Unit {
    Unit {
        file_name: format!("{stem}.cu"),
        text: format!("#include \"{header}\"\n// unit {stem}\n"),
        needs_sm90a: false,
    }
}

/// A finished build of two generated units, `a` and `b`, and of `library.cu`.
fn built(name: &str) -> Build {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("build script").join(name);
    fs::remove_dir_all(&root).ok();
    fs::create_dir_all(root.join("kernels/cuda")).unwrap();
    for file in ["a.cuh", "b.cuh", "library.cu"] {
        fs::write(root.join("kernels/cuda").join(file), "// written\n").unwrap();
    }
    let nvcc = Path::new(env!("CARGO_MANIFEST_DIR")).join("build/fake_nvcc.sh");
    let build = Build {
        toolchain: Toolchain { nvcc, flags: Vec::new(), cutlass: root.join("kernels"), cache: None, identity: 0 },
        architectures: architecture_flags(None).unwrap(),
        units: vec![unit("a", "a.cuh"), unit("b", "b.cuh")],
        kernels: root.join("kernels"),
        profile: root,
    };
    assert_eq!(run(&build).unwrap(), EVERYTHING);
    build
}

const EVERYTHING: &str = "a b libnibble_cuda library";

fn folder(build: &Build) -> PathBuf {
    build.profile.join("nibble-cuda")
}

fn linked(build: &Build) -> String {
    fs::read_to_string(build.profile.join(LIBRARY)).unwrap()
}

/// The stems of what nvcc was asked to make.
fn run(build: &Build) -> Result<String> {
    let log = folder(build).join("calls.log");
    fs::remove_file(&log).ok();
    build.run("2")?;
    let log = fs::read_to_string(log).unwrap_or_default();
    let mut stems: Vec<_> = log.lines().map(|line| Path::new(line).file_prefix().unwrap().to_str().unwrap()).collect();
    stems.sort_unstable();
    // File times are coarse, and the test's next edit must be newer than what was just made.
    std::thread::sleep(Duration::from_millis(20));
    Ok(stems.join(" "))
}

#[test]
fn a_second_build_runs_nothing_though_the_library_is_backdated() {
    let build = built("second");
    fs::File::open(build.profile.join(LIBRARY)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(run(&build).unwrap(), "");
}

#[test]
fn an_edit_recompiles_only_the_units_that_read_it() {
    let mut build = built("edit");
    fs::write(build.kernels.join("cuda/b.cuh"), "// edited\n").unwrap();
    assert_eq!(run(&build).unwrap(), "b libnibble_cuda");
    build.units[0].text += "// another kernel\n";
    assert_eq!(run(&build).unwrap(), "a libnibble_cuda");
}

#[test]
fn other_architectures_or_another_compiler_recompile_everything() {
    let mut build = built("flags");
    build.architectures = architecture_flags(Some("sm_89")).unwrap();
    assert_eq!(run(&build).unwrap(), EVERYTHING);
    build.toolchain.identity += 1;
    assert_eq!(run(&build).unwrap(), EVERYTHING);
}

#[test]
fn a_unit_that_needs_sm90a_is_compiled_for_nothing_else() {
    let mut build = built("sm90a");
    build.units[1].needs_sm90a = true;
    assert_eq!(run(&build).unwrap(), "b libnibble_cuda");
    let linked = linked(&build);
    assert!(linked.contains("unit a\n// for compute_80 sm_80 sm_90a\n"), "{linked}");
    assert!(linked.contains("unit b\n// for sm_90a\n"), "{linked}");
}

#[test]
fn hopper_kernels_are_built_and_registered_only_with_sm90a() {
    for (list, expected) in [(None, true), (Some("sm_90a"), true), (Some("sm_80,sm_90"), false)] {
        let units = units(&variants_for(&architecture_flags(list).unwrap()), Split::Tile);
        let is_hopper = |unit: &Unit| unit.file_name.starts_with("hopper_");
        assert!(units.iter().all(|unit| unit.needs_sm90a == is_hopper(unit)));
        assert_eq!(units.iter().any(is_hopper), expected);
        assert_eq!(units.last().unwrap().text.contains("hopper_"), expected);
    }
}

#[test]
fn a_removed_unit_leaves_the_library() {
    let mut build = built("removed");
    assert!(linked(&build).contains("unit b"));
    build.units.pop();
    assert_eq!(run(&build).unwrap(), "libnibble_cuda");
    assert!(!linked(&build).contains("unit b"));
    assert!(!folder(&build).join("objects/generated/b.cu.o").exists());
}

#[test]
fn a_deleted_product_comes_back() {
    let build = built("deleted");
    fs::remove_file(build.profile.join(LIBRARY)).unwrap();
    assert_eq!(run(&build).unwrap(), "libnibble_cuda");
    assert!(linked(&build).contains("unit a"));
    fs::remove_file(folder(&build).join("objects/kernels/cuda/library.cu.o")).unwrap();
    assert_eq!(run(&build).unwrap(), "libnibble_cuda library");
}

#[test]
fn a_compile_error_is_shown_until_it_is_fixed() {
    let build = built("error");
    fs::write(build.kernels.join("cuda/library.cu"), "#error no such tile\n").unwrap();
    for _ in 0..2 {
        assert!(run(&build).unwrap_err().to_string().contains("library.cu:#error no such tile"));
    }
    fs::write(build.kernels.join("cuda/library.cu"), "// fixed\n").unwrap();
    assert_eq!(run(&build).unwrap(), "libnibble_cuda library");
}

#[test]
fn a_family_is_split_by_tile_or_only_by_type() {
    let tile = |rows, stages| Variant { family: Family::Float, rows, channels: 128, stages };
    let floats = [tile(16, 2), tile(16, 3), tile(32, 2), tile(32, 3)];
    let kernels = |split| {
        let launchers = units(&floats, split).into_iter().filter(|unit| unit.file_name.starts_with("float_"));
        Vec::from_iter(launchers.map(|unit| unit.text.matches("::launch(").count()))
    };
    assert_eq!(kernels(Split::Tile), [4; 4]);
    assert_eq!(kernels(Split::Type), [8; 2]);
}

#[test]
fn each_intel_tile_has_a_unit_and_each_kernel_a_name_of_its_own() {
    let units = xpu_variants::units();
    let ((_, table), launchers) = units.split_last().unwrap();
    let mut names = BTreeSet::new();
    for (variant, (file_name, text)) in xpu_variants::VARIANTS.iter().zip(launchers) {
        assert_eq!(*file_name, format!("{}.cpp", variant.name()));
        for name in variant.family.forms().into_iter().map(|form| variant.kernel_name(form)) {
            assert!(text.contains(&format!("struct {name} :")) && table.contains(&format!("\"{name}\"")));
            assert!(names.insert(name));
        }
    }
    assert!(table.contains(&format!("kKernelCount = {};", names.len())));
}

#[test]
fn settings_are_parsed_or_refused_by_name() {
    let wants = [None, Some("cpu"), Some("cpu, cuda"), Some("all")].map(|list| wanted("cuda", list).unwrap());
    assert_eq!(wants, [Want::IfUsable, Want::No, Want::Yes, Want::Yes]);
    let wants = [Some("cuda"), Some("auto,xpu"), Some("all")].map(|list| wanted("xpu", list).unwrap());
    assert_eq!(wants, [Want::No, Want::Yes, Want::Yes]);
    assert_eq!(
        architecture_flags(Some("sm_90a, compute_80,sm_90a")).unwrap(),
        ["--generate-code=arch=compute_80,code=compute_80", "--generate-code=arch=compute_90a,code=sm_90a"]
    );
    assert!(wanted("cuda", Some("cuda,rocm")).unwrap_err().to_string().contains("'rocm'"));
    assert!(split(Some("file")).unwrap_err().to_string().contains("'file'"));
    for name in ["sm_75", "90", "sm_9x"] {
        assert!(architecture_flags(Some(name)).unwrap_err().to_string().contains(name));
    }
}
