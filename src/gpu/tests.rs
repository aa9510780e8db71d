//! What the operator tests cannot see or reach through ORT, on the mock kernel library of `tests/mock`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::Mutex;
use std::{env, fs, thread};

use half::f16;

use super::device::enumerate;
use super::ledger::{Agreement, Costs, Terms};
use super::library::Library;
use super::{Context, Dense, Device, Kind, Moe, Pointer, Recording, Stream, lock};
use crate::backend::{Layer, LayerInputs};
use crate::error::{Error, Result};
use crate::float::{Float, Floats};
use crate::gpu::plan::routing::is_self_routed;
use crate::gpu::plan::scratch::{MAX_ROUTES, MAX_ROWS};
use crate::gpu::plan::variants::{Form, VARIANTS};
use crate::problem::{self, Activation, Function, Routing};
use crate::quant::{Code, IntValues, Matrix, Order, Projection, Values};

const MEMORY_BYTES: usize = 128 << 20;
const WIDTH: usize = 8;
const EXPERTS: usize = 2;

static MOCK: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = env::current_exe().unwrap().with_extension("mock");
    fs::create_dir_all(&folder).unwrap();
    let library = folder.join("compiled.so");
    let mut build = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mock/build.sh"));
    assert!(build.arg(&library).arg(format!("-DNIBBLE_MOCK_MEMORY_BYTES={MEMORY_BYTES}")).status().unwrap().success());
    library
});

/// A GPU that no other test shares.
struct Gpu {
    device: &'static Device,
    stream: Stream,
    library: libloading::Library,
}

impl Gpu {
    fn new(test: &str) -> Self {
        Self::posing(test, 90, true)
    }

    fn posing(test: &str, capability: i32, built_for_sm90a: bool) -> Self {
        let path = MOCK.with_file_name(format!("{test}.so"));
        fs::copy(&*MOCK, &path).unwrap();
        // SAFETY: the file is the mock.
        let library = unsafe { libloading::Library::new(&path) }.unwrap();
        // SAFETY: this is the function's type.
        unsafe { library.get::<extern "C" fn(i32, bool)>("nibble_mock_pose") }.unwrap()(capability, built_for_sm90a);
        let device = &enumerate(Kind::Cuda, Library::open(&path, Kind::Cuda).unwrap()).unwrap().leak()[0];
        Self { device, stream: device.stream().unwrap(), library }
    }

    fn slow_calls(&self) -> i64 {
        // SAFETY: this is the function's type.
        unsafe { self.library.get::<extern "C" fn() -> i64>("nibble_mock_slow_calls") }.unwrap()()
    }

    /// Copies through `stream`, and waits.
    fn copy(&self, stream: Stream, to: Pointer, from: Pointer, bytes: usize) {
        // SAFETY: the mock checks device addresses, and callers keep host ones alive.
        unsafe { self.device.copy(stream, to, from, bytes).and_then(|()| self.device.synchronize(stream)) }.unwrap();
    }

    /// A new tensor that lies `skew` bytes past an aligned address.
    fn upload(&self, bytes: &[u8], skew: usize) -> Pointer {
        let tensor = self.device.allocate(bytes.len() + skew).unwrap().at(skew);
        self.copy(self.stream, tensor, Pointer(bytes.as_ptr().expose_provenance()), bytes.len());
        tensor
    }

    fn download(&self, stream: Stream, tensor: Pointer, length: usize) -> Vec<u8> {
        let mut bytes = vec![0u8; length];
        self.copy(stream, Pointer(bytes.as_mut_ptr().expose_provenance()), tensor, length);
        bytes
    }
}

/// Expert `e` multiplies by `e + 1`, so that every result is exact and easy to state.
fn with_weights<T>(experts: usize, use_them: impl FnOnce(&Projection) -> T) -> T {
    let code = |index: usize| 8 + u8::from(index % WIDTH == index / WIDTH % WIDTH);
    let codes = Vec::from_iter((0..experts * WIDTH * WIDTH).step_by(2).map(|index| code(index) | code(index + 1) << 4));
    let scales = encode(Float::F32, (0..experts * WIDTH).map(|row| row / WIDTH + 1));
    let scales = Floats { kind: Float::F32, bytes: &scales };
    let values = IntValues {
        code: Code::Int4,
        order: Order::Raw,
        block: None,
        row_bytes: WIDTH / 2,
        codes: &codes,
        scales,
        zeros: None,
    };
    use_them(&Projection::Whole(Matrix {
        experts,
        channels: WIDTH,
        depth: WIDTH,
        values: Values::Int(values),
        bias: None,
    }))
}

fn encode(float: Float, values: impl Iterator<Item = usize>) -> Vec<u8> {
    match float {
        Float::F32 => values.flat_map(|value| (value as f32).to_le_bytes()).collect(),
        _ => values.flat_map(|value| f16::from_f32(value as f32).to_le_bytes()).collect(),
    }
}

fn new_moe(gpu: &Gpu, float: Float) -> Result<Moe> {
    forced_moe(gpu, float, &[])
}

fn forced_moe(gpu: &Gpu, float: Float, forced: &[String]) -> Result<Moe> {
    let problem = problem::Moe {
        float,
        experts: EXPERTS,
        hidden: WIDTH,
        inter: WIDTH,
        top_k: 1,
        routing: Routing::Given { normalize: false },
        activation: Activation { function: Function::Relu, gate: None },
        int8_activations: false,
        shared: problem::Shared::NONE,
    };
    with_weights(EXPERTS, |weights| Moe::new(gpu.device, problem, [weights; 2], 1.0, forced))
}

/// The tensors of a MoE run. Their periods are primes, so that a row from the wrong place shows.
struct Run {
    tokens: usize,
    inputs: [Pointer; 3],
    y: Pointer,
    expected: Vec<u8>,
}

impl Run {
    fn new(gpu: &Gpu, float: Float, tokens: usize, skew: usize) -> Self {
        let x = |index: usize| (index + tokens) % 101;
        let (expert, weight) = (|token: usize| token % 7 % EXPERTS, |token: usize| token % 5);
        let logits = (0..tokens * EXPERTS).map(|index| usize::from(index % EXPERTS == expert(index / EXPERTS)));
        let weights = (0..tokens * EXPERTS).map(|index| weight(index / EXPERTS));
        let inputs = [encode(float, (0..tokens * WIDTH).map(x)), encode(float, logits), encode(float, weights)];
        let y = |index: usize| x(index) * (expert(index / WIDTH) + 1).pow(2) * weight(index / WIDTH);
        let expected = encode(float, (0..tokens * WIDTH).map(y));
        let y = gpu.upload(&vec![0xff; expected.len()], skew);
        Self { tokens, inputs: inputs.map(|bytes| gpu.upload(&bytes, skew)), y, expected }
    }

    fn enqueue(&self, moe: &Moe, stream: Stream) -> Result<()> {
        self.enqueue_in(moe, &Context::on(stream))
    }

    fn enqueue_in(&self, moe: &Moe, context: &Context) -> Result<()> {
        let [x, logits, given_weights] = self.inputs;
        // SAFETY: the mock checks every address.
        unsafe { moe.launch(context, self.tokens, LayerInputs { logits, given_weights, ..LayerInputs::of(x) }, self.y) }
    }

    fn check(&self, gpu: &Gpu, stream: Stream) {
        assert!(gpu.download(stream, self.y, self.expected.len()) == self.expected, "{} tokens", self.tokens);
    }
}

#[test]
fn moe_is_right_in_chunks_and_on_skewed_tensors() {
    let gpu = Gpu::new("moe");
    for (float, skew) in [(Float::F16, 0), (Float::F16, 2), (Float::F32, 4)] {
        let moe = new_moe(&gpu, float).unwrap();
        for tokens in [0, 1, 300, MAX_ROUTES + 3] {
            let run = Run::new(&gpu, float, tokens, skew);
            run.enqueue(&moe, gpu.stream).unwrap();
            run.check(&gpu, gpu.stream);
        }
    }
}

#[test]
fn moe_is_right_on_every_quantized_variant_and_logs_when_it_routes_itself() {
    let gpu = Gpu::new("variants");
    let runs =
        [Float::F16, Float::F32].map(|float| (float, [1, 8, 9, 16, 17, 700].map(|n| Run::new(&gpu, float, n, 0))));
    for variant in VARIANTS.iter().filter(|variant| variant.forms().contains(&Form::Int4)) {
        for (float, runs) in &runs {
            let moe = forced_moe(&gpu, *float, &[variant.name()]).unwrap();
            for run in runs {
                let lines = Mutex::new(Vec::new());
                let log = |line: &str| lines.lock().unwrap().push(line.to_owned());
                run.enqueue_in(&moe, &Context { log: Some(&log), ..Context::on(gpu.stream) }).unwrap();
                let self_routed = is_self_routed(run.tokens, EXPERTS, variant);
                let is_right =
                    |line: &String| line.contains(&variant.name()) && line.contains("self-routed") == self_routed;
                let lines = lines.into_inner().unwrap();
                assert_eq!(lines.iter().filter(|line| is_right(line)).count(), 2, "{lines:?}");
                run.check(&gpu, gpu.stream);
            }
        }
    }
}

#[test]
fn hopper_variants_need_both_the_gpu_and_the_kernels() {
    for (capability, built) in [(90, true), (90, false), (86, true)] {
        let gpu = Gpu::posing(&format!("pose_{capability}_{built}"), capability, built);
        let expected = capability == 90 && built;
        assert_eq!(gpu.device.variant_names().iter().any(|name| name.starts_with("hopper")), expected);
        assert_eq!(gpu.device.family_names().iter().any(|name| name == "hopper"), expected);
        let (moe, run) = (new_moe(&gpu, Float::F16).unwrap(), Run::new(&gpu, Float::F16, 700, 0));
        run.enqueue(&moe, gpu.stream).unwrap();
        run.check(&gpu, gpu.stream);
    }
}

#[test]
fn dense_is_right_in_chunks_and_on_skewed_tensors() {
    let gpu = Gpu::new("dense");
    for (float, skew, rows) in [(Float::F16, 0, MAX_ROWS + 3), (Float::F16, 2, 300), (Float::F32, 4, 300)] {
        let problem = problem::Dense { float, n: WIDTH, k: WIDTH, int8_activations: false };
        let dense = with_weights(1, |weights| Dense::new(gpu.device, problem, weights, &[])).unwrap();
        let values = encode(float, (0..rows * WIDTH).map(|index| index % 101));
        let (x, y) = (gpu.upload(&values, skew), gpu.upload(&vec![0xff; values.len()], skew));
        // SAFETY: the mock checks every address.
        unsafe { dense.run(&Context::on(gpu.stream), rows, x, y) }.unwrap();
        assert!(gpu.download(gpu.stream, y, values.len()) == values, "{rows} rows of {float:?}");
    }
}

#[test]
fn a_warm_run_neither_allocates_nor_frees_nor_waits() {
    let gpu = Gpu::new("warm");
    let moe = new_moe(&gpu, Float::F32).unwrap();
    let runs = [1, 9000].map(|tokens| Run::new(&gpu, Float::F32, tokens, 0));
    let (cold, run_all) = (gpu.slow_calls(), || runs.iter().for_each(|run| run.enqueue(&moe, gpu.stream).unwrap()));
    run_all();
    assert_eq!(gpu.slow_calls(), cold + 2, "two blocks are allocated, and the outgrown one is not freed");
    run_all();
    assert_eq!(gpu.slow_calls(), cold + 2);
}

#[test]
fn scratch_is_shared_on_one_stream_and_freed_with_its_last_operator() {
    let gpu = Gpu::new("shared");
    let (run, reserved) = (Run::new(&gpu, Float::F16, 5, 0), || gpu.device.stats().reserved);
    let empty = reserved();
    let [first, second] = [(); 2].map(|()| new_moe(&gpu, Float::F16).unwrap());
    run.enqueue(&first, gpu.stream).unwrap();
    let one_block = reserved();
    run.enqueue(&second, gpu.stream).unwrap();
    assert_eq!(reserved(), one_block);
    run.enqueue(&second, Stream(0)).unwrap();
    assert!(reserved() > one_block);
    drop(first);
    let calls = gpu.slow_calls();
    run.enqueue(&second, gpu.stream).unwrap();
    assert_eq!(gpu.slow_calls(), calls);
    drop(second);
    assert_eq!(reserved(), empty);
    run.check(&gpu, gpu.stream);
}

#[test]
fn a_run_that_starts_while_another_is_being_enqueued_gets_its_own_scratch() {
    let gpu = Gpu::new("interleaved");
    let moe = new_moe(&gpu, Float::F16).unwrap();
    let [outer, inner] = [40, 41].map(|tokens| Run::new(&gpu, Float::F16, tokens, 0));
    // The log is called between launches, so the other thread's run lands in the middle of this one every time.
    let log = |_: &str| thread::scope(|scope| scope.spawn(|| inner.enqueue(&moe, gpu.stream)).join().unwrap().unwrap());
    outer.enqueue_in(&moe, &Context { log: Some(&log), ..Context::on(gpu.stream) }).unwrap();
    outer.check(&gpu, gpu.stream);
    inner.check(&gpu, gpu.stream);
}

#[test]
fn running_out_of_memory_leaves_everything_usable() {
    let gpu = Gpu::new("full");
    let (moe, run) = (new_moe(&gpu, Float::F16).unwrap(), Run::new(&gpu, Float::F16, 5, 0));
    let mut hoard = Vec::new();
    for bytes in (8..27).rev().map(|power| 1 << power) {
        hoard.extend(std::iter::from_fn(|| gpu.device.allocate(bytes).ok()));
    }
    assert!(matches!(run.enqueue(&moe, gpu.stream), Err(Error::OutOfMemory(_))));
    assert!(matches!(new_moe(&gpu, Float::F16), Err(Error::OutOfMemory(_))));
    hoard.into_iter().for_each(|pointer| gpu.device.free(pointer));
    run.enqueue(&moe, gpu.stream).unwrap();
    run.check(&gpu, gpu.stream);
}

#[test]
fn under_a_cap_the_longest_unused_graph_makes_room() {
    let (device, costs, cap) = (Gpu::new("graphs").device, Costs::of_cuda(132, 90), 2 << 30);
    lock(&device.pool).ledger.costs = costs;
    let _agreement = Agreement::new(device, Terms { cap: Some(cap), is_tight: true, page_tables: 0 });
    let record = |launches| Recording::of(device, launches, |_| Ok(()));
    // SAFETY: they launch nothing.
    let is_kept = |recording: &Recording| unsafe { recording.replay() }.unwrap();
    let [first, second] = [(); 2].map(|()| record(1500).unwrap());
    assert!(is_kept(&first));
    let third = record(1500).unwrap();
    assert_eq!([&first, &second, &third].map(is_kept), [true, false, true]);
    assert!(matches!(record(1 << 20), Err(Error::OutOfMemory(_))));
}

#[test]
fn the_mock_reports_a_tensor_that_is_too_short() {
    let gpu = Gpu::new("short");
    let run = Run { tokens: 300, ..Run::new(&gpu, Float::F16, 5, 0) };
    run.enqueue(&new_moe(&gpu, Float::F16).unwrap(), gpu.stream).unwrap();
    // SAFETY: the stream is the device's.
    let error = unsafe { gpu.device.synchronize(gpu.stream) }.unwrap_err();
    assert!(error.to_string().contains("choice.logits overruns its allocation"), "{error}");
}

#[test]
fn a_missing_library_is_named() {
    let error = Library::open(Path::new("/nowhere/libnibble_cuda.so"), Kind::Cuda).err().unwrap().to_string();
    assert!(error.contains("/nowhere/libnibble_cuda.so") && error.contains("No such file"), "{error}");
}
