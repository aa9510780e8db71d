//! Times whole layers on the first GPU, with each variant forced in turn.
#![allow(unsafe_code)]

use std::time::Instant;

use half::f16;
use onnxruntime_ep_nibble::backend::{Context, Layer as _, LayerInputs, Pointer};
use onnxruntime_ep_nibble::float::{Float, Floats};
use onnxruntime_ep_nibble::gpu::{self, Device, Recording};
use onnxruntime_ep_nibble::problem::{self, Activation, Function, Gate, Routing, Shared};
use onnxruntime_ep_nibble::quant::{Code, IntValues, Matrix, Order, Projection, Values};

use crate::Result;
use crate::record::{PLANNER, Sample, Sweep};
use crate::shapes::{Plan, Shape};

/// Runs take turns among copies of the weights that are this large together, so that they miss the L2 cache.
const COLD_BYTES: usize = 300 << 20;
/// Room for any tensor of the shapes.
const TENSOR_BYTES: usize = 576 << 20;
/// How long one timing lasts, in microseconds.
const BURST: f32 = 1000.0;
const MAX_RUNS: usize = 128;

/// `bytes` of random data: codes or, given the range of their magnitudes, f16 values. Zeros would run faster than real data.
fn random(bytes: usize, range: Option<(f32, f32)>) -> Vec<u8> {
    let mut state = 1u64;
    let element = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let bits = (state >> 48) as u16;
        range.map_or(bits, |(low, high)| {
            f16::from_f32(low + (high - low) * f32::from(bits) / 65536.0).to_bits() | bits << 15
        })
    };
    // Of a prime length, so that no two rows of a tensor are alike.
    let pattern = Vec::from_iter(std::iter::repeat_with(element).take(2_000_003).flat_map(u16::to_le_bytes));
    pattern.repeat(bytes.div_ceil(pattern.len()))
}

enum Layer {
    Dense(gpu::Dense),
    Moe(gpu::Moe),
}

struct Bench {
    device: &'static Device,
    codes: Vec<u8>,
    /// Scales, or f16 weights.
    small: Vec<u8>,
    /// Activations and logits.
    input: Pointer,
    output: Pointer,
}

impl Bench {
    fn new(plan: &Plan) -> Result<Self> {
        let device = &gpu::devices(gpu::Kind::Cuda)?[0];
        let most = |unquantized| {
            let shapes = plan.iter().filter(|(shape, _)| (shape.block == 0) == unquantized);
            shapes.map(|(shape, _)| shape.weight_bytes()).max().unwrap_or(0)
        };
        let (stream, input) = (device.stream()?, device.allocate(TENSOR_BYTES)?);
        let values = random(TENSOR_BYTES, Some((0.0, 2.0)));
        // SAFETY: both sides hold that many bytes, and `values` outlives the wait.
        unsafe {
            device.copy(stream, input, Pointer(values.as_ptr().expose_provenance()), TENSOR_BYTES)?;
            device.synchronize(stream)?;
        }
        let (codes, small) = (random(most(false), None), random(most(true).max(most(false) / 8), Some((0.001, 0.005))));
        Ok(Self { device, codes, small, input, output: device.allocate(TENSOR_BYTES)? })
    }

    fn layer(&self, shape: &Shape) -> Result<Layer> {
        let Shape { hidden, inner, experts, top_k, block } = *shape;
        let int8_activations = false;
        let (float, small) = (Float::F16, Floats { kind: Float::F16, bytes: &self.small });
        let projection = |(channels, depth): (usize, usize)| {
            let ints = IntValues {
                code: Code::Int4,
                order: Order::Raw,
                block: Some(block),
                row_bytes: depth / 2,
                codes: &self.codes,
                scales: small,
                zeros: None,
            };
            let values = if block == 0 { Values::Float(small) } else { Values::Int(ints) };
            Projection::Whole(Matrix { experts, channels, depth, values, bias: None })
        };
        let weights = Vec::from_iter(shape.matrices().into_iter().map(projection));
        if experts == 1 {
            let problem = problem::Dense { float, n: inner, k: hidden, int8_activations };
            return Ok(Layer::Dense(gpu::Dense::new(self.device, problem, &weights[0], &[])?));
        }
        let gate =
            Gate { gate_limit: f32::INFINITY, activated_limit: f32::INFINITY, up_limit: f32::INFINITY, beta: 0.0 };
        let activation = Activation { function: Function::Silu { alpha: 1.0 }, gate: Some(gate) };
        let routing = Routing::Softmax { normalize: true };
        let problem = problem::Moe {
            float,
            experts,
            hidden,
            inter: inner,
            top_k,
            routing,
            activation,
            int8_activations,
            shared: Shared::NONE,
        };
        Ok(Layer::Moe(gpu::Moe::new(self.device, problem, [&weights[0], &weights[1]], 1.0, &[])?))
    }

    /// A CUDA graph of `count` runs, so that the host's speed does not count. Each run has its own logits.
    fn record(&self, layers: &[Layer], tokens: usize, count: usize) -> Result<Recording> {
        let enqueue = |stream| {
            (0..count).try_for_each(|run| {
                let (context, logits) = (Context::on(stream), Pointer(self.input.0 + run * 65536));
                // SAFETY: the stream is the device's, and `TENSOR_BYTES` covers every tensor.
                unsafe {
                    match &layers[run % layers.len()] {
                        Layer::Dense(dense) => dense.run(&context, tokens, self.input, self.output),
                        Layer::Moe(moe) => moe.launch(
                            &context,
                            tokens,
                            LayerInputs { logits, ..LayerInputs::of(self.input) },
                            self.output,
                        ),
                    }
                }
            })
        };
        Ok(Recording::of(self.device, 0, enqueue)?)
    }

    fn micros(&self, recording: &Recording) -> Result<f32> {
        let start = Instant::now();
        // SAFETY: the layers and the tensors outlive their recordings.
        unsafe {
            recording.replay()?;
            self.device.synchronize(self.device.stream()?)?;
        }
        Ok(start.elapsed().as_secs_f32() * 1e6)
    }

    /// Microseconds per run: the better of two bursts, unless the first already takes longer than `hopeless`.
    fn measure(&self, layers: &mut [Layer], variant: &str, tokens: usize, count: usize, hopeless: f32) -> Result<f32> {
        let forced = [variant.to_owned()];
        for layer in &mut *layers {
            match layer {
                Layer::Dense(dense) => dense.force(&forced),
                Layer::Moe(moe) => moe.force(&forced),
            }?;
        }
        let recording = self.record(layers, tokens, count)?;
        let time = || self.micros(&recording).map(|micros| micros / count as f32);
        // The first replay also loads the kernels and the graph.
        time()?;
        let once = time()?;
        Ok(if once > hopeless { once } else { once.min(time()?) })
    }

    fn sweep(&self, shape: Shape, token_counts: &[usize], samples: &mut Vec<Sample>) -> Result<()> {
        let copies = COLD_BYTES.div_ceil(shape.weight_bytes()).min(64);
        let mut layers = (0..copies).map(|_| self.layer(&shape)).collect::<Result<Vec<_>>>()?;
        let variants = crate::fit::candidates(self.device.machine(), &shape)?;
        for &tokens in token_counts {
            let rough = self.measure(&mut layers, PLANNER, tokens, 4, f32::INFINITY)?;
            let count = ((BURST / rough) as usize).clamp(2, MAX_RUNS);
            let mut best = rough;
            // The smallest tiles would take most of the sweep's time where they have no chance.
            let has_chance = |rows: usize| rows > 16 || tokens * shape.top_k <= 32 * rows * shape.experts;
            for variant in variants
                .iter()
                .filter(|variant| has_chance(variant.rows))
                .map(|variant| variant.name())
                .chain([PLANNER.to_owned()])
            {
                let hopeless = if variant == PLANNER { f32::INFINITY } else { 1.5 * best };
                let micros = self.measure(&mut layers, &variant, tokens, count, hopeless)?;
                best = best.min(micros);
                samples.push(Sample { shape, tokens, variant, micros });
            }
        }
        Ok(())
    }
}

pub fn run(plan: &Plan, starting: impl Fn(&Shape)) -> Result<Sweep> {
    let (bench, mut samples) = (Bench::new(plan)?, Vec::new());
    for &(shape, token_counts) in plan {
        starting(&shape);
        bench.sweep(shape, token_counts, &mut samples)?;
    }
    Ok(Sweep { device: bench.device.name().to_owned(), machine: bench.device.machine(), samples })
}
