//! Seeded random nodes, valid and damaged, through the checks, the repacking and every CPU variant of this machine.
#![allow(unsafe_code, reason = "it replaces the allocator and stands in for the runtime")]

mod damage;
mod heap;
mod host;
mod host_experts;
mod nodes;
mod seeds;

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use heap::Mode;
use host::Model;
use nodes::Sizes;
use onnxruntime_ep_nibble::backend::Backend;
use onnxruntime_ep_nibble::cpu::{Cpu, variant_names};
use onnxruntime_ep_nibble::error::Error;
use onnxruntime_ep_nibble::float::Floats;
use onnxruntime_ep_nibble::ops::{Element, Input, Op, Options, Setup, check};
use seeds::Dice;

const GUARDS: [Mode; 2] = [Mode::GuardAfter, Mode::GuardBefore];

fn valid_model(dice: &mut Dice, sizes: Sizes) -> Model {
    let node = nodes::any(dice, sizes);
    Model::new(dice, &node).expect("the sizes are small")
}

fn assert_names_the_node(error: &Error) {
    assert!(!matches!(error, Error::Runtime(_)) && error.to_string().contains(nodes::NAME), "{error:?}");
}

/// Where blocks lie and what they held before must not change a bit, and no element may keep its NaN.
#[test]
fn kernels_stay_inside_their_buffers() {
    seeds::each(300, |dice| {
        let (rows, width) = dice.pick(&[(8, 400), (8, 400), (70, 200), (600, 50)]);
        let sizes = Sizes::up_to(dice, rows, width);
        let model = valid_model(dice, sizes);
        let Element::Float(kind) = model.element() else { unreachable!() };
        for variant in variant_names() {
            let output = model.run(&variant).unwrap();
            let is_finite = |index| Floats { kind, bytes: &output }.get(index).is_finite();
            assert!((0..output.len() / kind.bytes()).all(is_finite), "{variant}: {:?}", model.node);
            for mode in GUARDS {
                let guarded = heap::with(mode, || model.clone().run(&variant)).unwrap();
                assert!(guarded == output, "{variant} with {mode:?}: {:?}", model.node);
            }
        }
    });
}

#[test]
fn a_damaged_node_runs_or_is_refused_by_name() {
    let (mut ran, mut refused, variants) = (0, 0, variant_names());
    let is_empty = |input: &Input| input.shape.as_ref().is_some_and(|shape| shape.0.contains(&Some(0)));
    seeds::each(10_000, |dice| {
        let sizes = Sizes::up_to(dice, 4, 40);
        let mut node = nodes::any(dice, sizes);
        (0..dice.pick(&[0, 1, 1, 1, 1, 1, 2, 2, 3])).for_each(|_| damage::damage(dice, &mut node));
        let verdict = check(&node, Setup { options: &Options::default(), limits: Cpu.limits() })
            .map(drop)
            .inspect_err(assert_names_the_node);
        let Some(mut model) = Model::new(dice, &node) else { return };
        model.scramble(dice);
        // Guards are slow, and a refused node gets nowhere near a kernel.
        let mode = if verdict.is_ok() && dice.one_in(4) { dice.pick(&GUARDS) } else { Mode::Plain };
        match heap::with(mode, || model.clone().run(&dice.pick(&variants))).inspect_err(assert_names_the_node) {
            Ok(_) => {
                // A `B` that is fed may be empty in one run, whatever its other sizes.
                let is_omitted = node.op == Op::MatMulNBits && node.inputs[1].as_ref().is_some_and(is_empty);
                assert!(verdict.is_ok() || is_omitted, "refused with its shapes declared, runs without: {node:?}");
                ran += 1;
            }
            Err(_) => refused += 1,
        }
    });
    assert!(ran + refused < 100 || (ran > refused / 10 && refused > ran / 10), "{ran} ran and {refused} did not");
}

/// Each size in turn is so large that whatever grows with it is a large block.
#[test]
fn each_large_allocation_may_fail() {
    const ONES: Sizes = Sizes { rows: 1, hidden: 1, inter: 1, experts: 1, top_k: 1 };
    let extremes = [
        Sizes { hidden: 4 * heap::LARGE_BYTES, ..ONES },
        Sizes { hidden: 4 * heap::LARGE_BYTES, rows: 20, ..ONES },
        Sizes { inter: heap::LARGE_BYTES / 2, ..ONES },
        Sizes { rows: 5000, ..ONES },
        Sizes { rows: 100, experts: 64, top_k: 64, ..ONES },
        Sizes { rows: 60, experts: 4096, top_k: 64, ..ONES },
    ];
    let (mut failures, variants) = (0, variant_names());
    seeds::each(60, |dice| {
        let model = std::iter::repeat_with(|| {
            let sizes = dice.pick(&extremes);
            let node = nodes::any(dice, sizes);
            Model::new(dice, &node)
        });
        let (model, variant) = (model.flatten().next().unwrap(), dice.pick(&variants));
        let expected = model.run(&variant).unwrap();
        for result in (0..).map_while(|index| heap::failing(index, || model.run(&variant))) {
            failures += 1;
            match result {
                Ok(output) => assert!(output == expected, "wrong for want of memory: {:?}", model.node),
                Err(error @ Error::OutOfMemory(_)) => assert_names_the_node(&error),
                Err(other) => panic!("{other:?}"),
            }
        }
    });
    assert!(failures > 0, "no block was large");
}

/// The tests above prove nothing unless a stray read does fault. This one makes each in a process of its own.
#[test]
fn the_guards_fault() {
    const VARIABLE: &str = "NIBBLE_FUZZ_STRAY_READ";
    const BYTES: usize = 4096 * 3;
    let strays = [(Mode::GuardAfter, BYTES as isize), (Mode::GuardBefore, -1)];
    if let Ok(index) = std::env::var(VARIABLE).map(|index| index.parse::<usize>().unwrap()) {
        let (mode, offset) = strays[index % 2];
        let (block, mapping) = heap::with(mode, || (vec![1_u8; BYTES], memmap2::MmapMut::map_anon(BYTES).unwrap()));
        // SAFETY: none; the process is meant to die here, and to leave no core file.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
            [block.as_ptr(), mapping.as_ptr()][index / 2].wrapping_offset(offset).read_volatile();
        }
        return;
    }
    for index in 0..2 * strays.len() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let done = child.arg("the_guards_fault").env(VARIABLE, index.to_string()).output().unwrap();
        assert_eq!(done.status.signal(), Some(libc::SIGSEGV), "stray read {index}: {done:?}");
    }
}
