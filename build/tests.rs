//! The build script against a fake nvcc.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, SystemTime};

use jobserver::Client;

use super::cuda::Build;
use super::options::{Want, architecture_flags, split, variants_for, wanted};
use super::step::parse_depfile;
use super::toolchain::Toolchain;
use super::variants::{Family, Split, Unit, Variant, units};
use super::{Result, jobs, xpu_variants};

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
        toolchain: Toolchain { nvcc, cutlass: root.join("kernels"), cache: None, identity: 0 },
        architectures: architecture_flags(None).unwrap(),
        units: vec![unit("a", "a.cuh"), unit("b", "b.cuh")],
        kernels: root.join("kernels"),
        folder: root.join("work"),
        library: root.join("libnibble_cuda.so"),
    };
    assert_eq!(run(&build).unwrap(), EVERYTHING);
    build
}

const EVERYTHING: &str = "generated_a generated_b library linked";

/// The stems of what nvcc was asked to make.
fn run(build: &Build) -> Result<String> {
    let log = build.folder.join("calls.log");
    fs::remove_file(&log).ok();
    build.run(&Client::new(1)?)?;
    let log = fs::read_to_string(log).unwrap_or_default();
    let mut stems: Vec<_> = log.lines().map(|line| Path::new(line).file_stem().unwrap().to_str().unwrap()).collect();
    stems.sort_unstable();
    Ok(stems.join(" "))
}

/// File times are coarse, so a test moves the whole tree into the past before it edits a file.
fn age(build: &Build) {
    let past = SystemTime::now() - Duration::from_secs(100);
    for folder in ["kernels/cuda", "generated", "objects", ""] {
        let paths = fs::read_dir(build.folder.join(folder)).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.is_file()).for_each(|path| fs::File::open(path).unwrap().set_modified(past).unwrap());
    }
}

#[test]
fn a_second_build_rewrites_and_runs_nothing() {
    let build = built("second");
    age(&build);
    let modified = || build.folder.join("generated/a.cu").metadata().unwrap().modified().unwrap();
    let before = modified();
    assert_eq!(run(&build).unwrap(), "");
    assert_eq!(modified(), before);
}

#[test]
fn an_edit_recompiles_only_the_units_that_read_it() {
    let mut build = built("edit");
    age(&build);
    fs::write(build.kernels.join("cuda/b.cuh"), "// edited\n").unwrap();
    assert_eq!(run(&build).unwrap(), "generated_b linked");
    build.units[0].text += "// another kernel\n";
    assert_eq!(run(&build).unwrap(), "generated_a linked");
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
    assert_eq!(run(&build).unwrap(), "generated_b linked");
    let linked = fs::read_to_string(&build.library).unwrap();
    assert!(linked.contains("unit a\n// for compute_80 sm_80 sm_90a\n"), "{linked}");
    assert!(linked.contains("unit b\n// for sm_90a\n"), "{linked}");
}

#[test]
fn hopper_kernels_are_built_and_registered_only_with_sm90a() {
    for (list, expected) in [(None, true), (Some("sm_90a"), true), (Some("sm_80,sm_90"), false)] {
        let units = units(&variants_for(&architecture_flags(list).unwrap()), Split::Tile);
        let is_hopper = |unit: &Unit| ["hopper_", "w4a8_"].iter().any(|family| unit.file_name.starts_with(family));
        assert!(units.iter().all(|unit| unit.needs_sm90a == is_hopper(unit)));
        assert_eq!(units.iter().any(is_hopper), expected);
        assert_eq!(units.last().unwrap().text.contains("hopper_"), expected);
    }
}

#[test]
fn a_removed_unit_leaves_nothing_behind() {
    let mut build = built("removed");
    assert!(fs::read_to_string(&build.library).unwrap().contains("unit b"));
    build.units.pop();
    assert_eq!(run(&build).unwrap(), "linked");
    assert!(!fs::read_to_string(&build.library).unwrap().contains("unit b"));
    for stale in ["generated/b.cu", "objects/generated_b.o", "objects/generated_b.d"] {
        assert!(!build.folder.join(stale).exists(), "{stale}");
    }
}

#[test]
fn a_deleted_product_comes_back() {
    let build = built("deleted");
    fs::remove_file(&build.library).unwrap();
    assert_eq!(run(&build).unwrap(), "linked");
    assert!(build.library.exists());
    fs::remove_file(build.folder.join("objects/library.o")).unwrap();
    assert_eq!(run(&build).unwrap(), "library linked");
}

#[test]
fn a_compile_error_is_shown_until_it_is_fixed() {
    let build = built("error");
    age(&build);
    fs::write(build.kernels.join("cuda/library.cu"), "#error no such tile\n").unwrap();
    for _ in 0..2 {
        assert!(run(&build).unwrap_err().to_string().contains("library.cu:#error no such tile"));
    }
    fs::write(build.kernels.join("cuda/library.cu"), "// fixed\n").unwrap();
    assert_eq!(run(&build).unwrap(), "library linked");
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
fn jobs_use_every_slot_and_no_more() {
    for limit in [1, 3] {
        let (running, most, together) = (AtomicUsize::new(0), AtomicUsize::new(0), Barrier::new(limit));
        let work = |_: &()| {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            together.wait();
            running.fetch_sub(1, SeqCst);
            Ok(())
        };
        jobs::for_each(&Client::new(limit - 1).unwrap(), &[(); 30], work).unwrap();
        assert_eq!(most.into_inner(), limit);
    }
}

#[test]
fn no_job_starts_after_a_failure() {
    let started = Mutex::new(Vec::new());
    let result = jobs::for_each(&Client::new(0).unwrap(), &[0, 1, 2], |&item| {
        started.lock().unwrap().push(item);
        if item == 1 { Err("broken".into()) } else { Ok(()) }
    });
    assert_eq!((result.unwrap_err().to_string().as_str(), started.into_inner().unwrap()), ("broken", vec![0, 1]));
}

#[test]
fn depfiles_may_wrap_and_hold_spaces() {
    let paths = parse_depfile("objects/a.o : a.cu \\\n    /opt/my\\ cuda/b.h \\\n    c.h\n");
    assert_eq!(paths, ["a.cu", "/opt/my cuda/b.h", "c.h"].map(PathBuf::from));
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
